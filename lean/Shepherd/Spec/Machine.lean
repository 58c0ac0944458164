import Shepherd.Spec.Effects

/-! The trace machine: running a task while recording it, and following a record without running anything. -/

namespace Shepherd

/-- An execution of a commit, numbered in the order of recording. A notation, so that `omega` sees through it. -/
scoped notation "CommitId" => Nat

inductive Event where
  | imported
  | start
  | intent (intent : Intent)
  | intercept (verdicts : List Verdict)
  | outcome (outcome : Outcome)
  | finish (result : Outcome)
  | merge (source : CommitId)
  deriving DecidableEq

/-- An event, the state after it, and the effect that was performed to bring it about. -/
structure Step where
  event : Event
  state : State
  performed : Option Intent := none
  deriving DecidableEq

def effectsOf (steps : List Step) : List Intent := steps.filterMap (·.performed)

def stateAfter (state : State) : List Step → State
  | [] => state
  | step :: later => stateAfter step.state later

structure Run where
  steps : List Step
  result : Outcome

def Run.behind (run : Run) (earlier : List Step) : Run := ⟨earlier ++ run.steps, run.result⟩

/--
The steps from a recorded intent to its outcome. Handlers are consulted only if no verdicts are `recorded`, and
if they all let it pass, nothing is noted.
-/
def complete (oracle : Oracle) (handlers : List Handler) (state : State) (intent : Intent)
    (recorded : List Verdict) : List Step × Settled :=
  let fresh := if recorded = [] then consult handlers intent else []
  let settled := settle oracle state intent (recorded ++ fresh)
  let note : List Step := if fresh = [] then [] else [⟨.intercept fresh, state, none⟩]
  (note ++ [⟨.outcome settled.outcome, settled.state, settled.performed⟩], settled)

/-- Run a task to its end, recording each intent before its effect and each outcome after. -/
def execute (oracle : Oracle) (handlers : List Handler) (state : State) : Program → Run
  | .done result => ⟨[⟨.finish result, state, none⟩], result⟩
  | .perform intent next =>
    let effect := complete oracle handlers state intent []
    let rest := execute (oracle.after effect.2.performed.toList) handlers effect.2.state (next effect.2.outcome)
    rest.behind (⟨.intent intent, state, none⟩ :: effect.1)

/-- Where a task stands between two commits. -/
inductive Point where
  | ready (program : Program)
  | waiting (intent : Intent) (verdicts : List Verdict) (next : Outcome → Program)
  | ended (result : Outcome)

/-- Where the task stands after a recorded event, or `none` if it would have done something else. -/
def Point.accept : Point → Event → Option Point
  | .ready (.done result), .finish recorded => if result = recorded then some (.ended result) else none
  | .ready (.perform intent next), .intent recorded =>
    if intent = recorded then some (.waiting intent [] next) else none
  | .waiting intent _ next, .intercept verdicts => some (.waiting intent verdicts next)
  | .waiting _ _ next, .outcome outcome => some (.ready (next outcome))
  | _, _ => none

/-- How many of the recorded events the task repeats, and where it stands after those. -/
def follow (point : Point) : List Event → Nat × Point
  | [] => (0, point)
  | event :: later =>
    match point.accept event with
    | none => (0, point)
    | some next => ((follow next later).1 + 1, (follow next later).2)

/-- Go on live from a point. -/
def carryOn (oracle : Oracle) (handlers : List Handler) (state : State) : Point → Run
  | .ready program => execute oracle handlers state program
  | .waiting intent verdicts next =>
    let effect := complete oracle handlers state intent verdicts
    let rest := execute (oracle.after effect.2.performed.toList) handlers effect.2.state (next effect.2.outcome)
    rest.behind effect.1
  | .ended result => ⟨[], result⟩

end Shepherd
