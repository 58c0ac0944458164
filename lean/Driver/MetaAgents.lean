import Driver.Scopes
import Shepherd.Spec.MetaAgents

/-! Running a scripted meta-agent, and then forks of it. `difftest/meta_agents.py` has the twin of its body. -/

namespace Shepherd.Meta

open Lean (FromJson Json toJson)

inductive Line where
  | fork (handle : Nat)
  | emit (handle : Nat) (intent : Intent)
  | run (handle : Nat) (task : Driver.Script)
  | merge (handle source : Nat)
  | discard (handle : Nat)

/-- Each cut forks the latest meta-agent, as it was after so many requests. -/
structure Case where
  files : Tree
  lines : List Line
  cuts : List Nat

deriving instance FromJson for Line, Case

def Line.request (memory : Nat) : Line → Request
  | .fork handle => .fork handle
  | .emit handle intent => .emit handle (Driver.salt memory intent)
  | .run handle task => .run handle task.program
  | .merge handle source => .merge handle source
  | .discard handle => .discard handle

def numberOf : Answer → Nat
  | .result (.value text) => text.sum
  | .result _ => 100
  | .merged paths => 200 + paths.length
  | .conflict paths => 300 + paths.length
  | .notModelled => 1000000
  | _ => 0

/-- Its result is a number for each answer, and those so far go into what it asks for next. -/
def planOf (heard : Text) : List Line → Plan
  | [] => .done heard
  | line :: later => .request (line.request (heard.sum % 11)) fun answer => planOf (heard ++ [numberOf answer]) later

def play (case : Case) : Json := Id.run do
  let mut now : Store × Agent := (.init case.files, ⟨planOf [] case.lines, [0]⟩)
  let mut moments := [now]
  let mut agents := #[]
  for cut in none :: case.cuts.map some do
    if let some cut := cut then
      let (past, agent) := moments[cut]?.getD now
      now := agent.fork past now.1
      moments := moments.take cut ++ [now]
    while moments.length ≤ case.lines.length do
      now := now.2.step Sample.env now.1
      moments := moments ++ [now]
    agents := agents.push now.2
  let filesOf number := (now.1.scopes[number]?.filter (·.live)).map fun scope => (now.1.trace.state scope.head).files
  return toJson <| agents.map fun agent => Json.mkObj [
    ("result", match agent.plan with | .done result => toJson result | _ => .null),
    ("scopes", toJson (agent.scopes.map filesOf))]

end Shepherd.Meta
