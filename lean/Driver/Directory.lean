import Lean.Data.Json
import Shepherd.Spec.Directory
import Shepherd.Spec.Sample

/-! Playing the user's edits and the branches' operations, and saying what the files are after each. -/

namespace Shepherd.Directory

open Lean (FromJson ToJson Json toJson)

/--
The numbers of branches wrap around. `other` is the source of a merge, or says which of the branch's former heads to fork
or revert to. An edit sets a line to `value`, or without one removes the file.
-/
structure Move where
  verb : String
  branch : Nat
  other : Nat
  path : Path
  line : Nat
  value : Option Nat

structure Case where
  files : Tree
  moves : List Move

deriving instance FromJson for Move, Case
deriving instance ToJson for Answer

def Version.time : Version → Nat
  | .first _ => 0
  | .edit time .. | .join time .. => time

def Move.op (move : Move) (desk : Desk) (branch : Nat) (former : List Version) : Op :=
  let edited (version : Version) := move.value.map (((version.file move.path).getD [0, 0, 0]).set move.line)
  let place := desk.versions.idxOf (former[move.other % former.length]?.getD desk.directory)
  match move.verb with
  | "edit" => .edit move.path (edited desk.directory)
  | "new" => .new
  | "change" => .change branch move.path (desk.branches[branch]?.bind edited)
  | "fork" => .fork place
  | "revert" => .revert branch place
  | "merge" => .merge branch (move.other % desk.branches.length)
  | "sync" => .sync branch
  | "apply" => .apply branch
  | _ => .undo branch

def play (case : Case) : Json := Id.run do
  let mut desk := Desk.init case.files
  let mut heads : List (Nat × Version) := [(0, desk.directory)]
  let mut moves := #[]
  for move in case.moves do
    let branch := move.branch % desk.branches.length
    let reverted := (desk.branches[branch]?.map (desk.reverted branch)).getD []
    let (answer, next) := desk.step Sample.lines (move.op desk branch ((heads.filter (·.1 = branch)).map (·.2)))
    let mergesLines := next.versions.length > desk.versions.length && reverted = [] &&
      next.versions.head? matches some (.join _ _ _ _ _ (_ :: _))
    desk := next
    heads := (desk.branches.zipIdx.map (·.swap)).filter (· ∉ heads) ++ heads
    moves := moves.push <| Json.mkObj [
      ("answer", toJson answer), ("directory", toJson desk.directory.files),
      ("branches", toJson (desk.branches.map fun head => (head.time, head.files))),
      ("followsRevert", toJson (reverted != [])), ("mergesLines", toJson mergesLines)]
  return toJson moves

end Shepherd.Directory
