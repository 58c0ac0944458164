import Driver.Concurrency
import Driver.Directory
import Driver.MetaAgents
import Driver.Storage

/-! The model as a program: each line of input is a case of some kind, and each line of output says what it came to. -/

open Lean (Json fromJson?)
open Shepherd

def answer (line : String) : Except String Json := do
  let (kind, case) : String × Json ← Json.parse line >>= fromJson?
  match kind with
  | "scopes" => Driver.play <$> fromJson? case
  | "concurrency" => Concurrent.play <$> fromJson? case
  | "meta-agents" => Meta.play <$> fromJson? case
  | "directory" => Directory.play <$> fromJson? case
  | "storage" => Storage.play <$> fromJson? case
  | _ => throw s!"There is no kind {kind}."

def main : IO Unit := do
  let (input, output) := (← IO.getStdin, ← IO.getStdout)
  repeat
    let line ← input.getLine
    if line.isEmpty then break
    output.putStrLn (← IO.ofExcept (answer line)).compress
    output.flush
