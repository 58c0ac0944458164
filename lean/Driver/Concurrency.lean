import Lean.Data.Json
import Shepherd.Spec.Concurrency

/-! Running a concurrent task under the order of outcomes that the runtime happened to have. -/

namespace Shepherd.Concurrent

open Lean (FromJson ToJson Json toJson)

/-- The task is run until the `recorded` outcomes have arrived. It is then resumed from the top, and gets the `later` ones. -/
structure Case where
  task : Task
  recorded : List (Nat × Nat)
  later : List (Nat × Nat)

deriving instance FromJson for Task, Case
deriving instance ToJson for Act

/-- Let the body work until it is idle, and do so again after each arrival. -/
def deliver {State : Type} (body : Body State) (record : List Entry) (arrivals : List (Nat × Nat)) : Run State := Id.run do
  let mut run := body.run record []
  for arrival in none :: arrivals.map some do
    if let some (id, value) := arrival then run := body.step run (.arrive id value)
    while !run.diverged && (body.advance (outcomesOf run.log) run.progress).isSome do
      run := body.step run .work
  return run

def play (case : Case) : Json :=
  let record := (deliver case.task.toBody [] case.recorded).log
  let resumed := deliver case.task.toBody record case.later
  Json.mkObj [
    ("acts", toJson resumed.progress.acts), ("finished", toJson (finishedIn record)),
    ("performed", toJson resumed.performed), ("result", toJson (resultOf resumed.progress.acts))]

end Shepherd.Concurrent
