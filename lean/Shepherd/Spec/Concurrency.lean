/-!
Concurrent bodies under any schedule. There is one machine for running and for resuming: a resumed body starts from
the top, with the recorded log already there.
-/

namespace Shepherd.Concurrent

/-- What a body does that is recorded. Each effect has an id of its own. -/
inductive Act where
  | ask (id argument : Nat)
  | cancel (id : Nat)
  | finish (result : Nat)
  deriving DecidableEq

inductive Entry where
  | did (act : Act)
  | outcome (id value : Nat)
  deriving DecidableEq

def actsOf (log : List Entry) : List Act := log.filterMap fun | .did act => some act | _ => none

def outcomesOf (log : List Entry) : List (Nat × Nat) :=
  log.filterMap fun | .outcome id value => some (id, value) | _ => none

/-- The effects that have an outcome. -/
def finishedIn (log : List Entry) : List Nat := (outcomesOf log).map (·.1)

def resultOf (acts : List Act) : Option Nat := acts.findSome? fun | .finish result => some result | _ => none

def isPending (log : List Entry) (id : Nat) : Bool :=
  (actsOf log).any (fun | .ask asked _ => asked = id | _ => false) && .cancel id ∉ actsOf log && id ∉ finishedIn log

/-- A body with all its tasks and subtasks, as one deterministic machine. -/
structure Body (State : Type) where
  start : State
  /-- A step of its own work, which may be an act. It is `none` when all of its tasks wait. -/
  next : State → Option (Option Act × State)
  hear : State → (id value : Nat) → State

/-- How far a body has got: how many outcomes it has heard, and what it has done. -/
structure Progress (State : Type) where
  state : State
  heard : Nat := 0
  acts : List Act := []

structure Run (State : Type) where
  progress : Progress State
  log : List Entry
  /-- The effects that this run has performed itself. -/
  performed : List Nat := []
  diverged : Bool := false

/-- A schedule is a list of these. So it decides how slow the body is, and when each effect ends, and how. -/
inductive Move where
  | work
  | arrive (id value : Nat)
  deriving DecidableEq

variable {State : Type} (body : Body State)

/-- The body works if it can. Only when it is idle does it hear the next outcome, in the order of the log. -/
def Body.advance (outcomes : List (Nat × Nat)) (now : Progress State) : Option (Progress State) :=
  match body.next now.state with
  | some (act, state) => some { now with state, acts := now.acts ++ act.toList }
  | none => outcomes[now.heard]?.map fun (id, value) =>
    { now with state := body.hear now.state id value, heard := now.heard + 1 }

def Body.step (run : Run State) : Move → Run State
  | .arrive id value =>
    if isPending run.log id then { run with log := run.log ++ [.outcome id value], performed := run.performed ++ [id] }
    else run
  | .work =>
    match body.advance (outcomesOf run.log) run.progress with
    | none => run
    | some progress =>
      if progress.acts <+: actsOf run.log ∨ actsOf run.log <+: progress.acts then
        { run with progress, log := run.log ++ (progress.acts.drop (actsOf run.log).length).map .did }
      else { run with diverged := true }

/-- Run the body on a record, which is empty for a new run. -/
def Body.run (record : List Entry) (schedule : List Move) : Run State :=
  schedule.foldl body.step { progress := { state := body.start }, log := record }

/-- Every record that there can be: any part of the log of a new run, or of a resumed one. -/
inductive Body.Recorded (body : Body State) : List Entry → Prop where
  | empty : Recorded body []
  | cut {record} (schedule : List Move) (count : Nat) :
    Recorded body record → Recorded body ((body.run record schedule).log.take count)

/-! Tasks that run side by side, race and cancel each other are such bodies. -/

inductive Task where
  /-- Compute for so many steps, and then ask for an effect, whose argument is all that the body remembers. -/
  | call (id thinking : Nat)
  | waiting (id : Nat)
  | done
  | sequence (first second : Task)
  | gather (one other : Task)
  /-- The first to end cancels the other. -/
  | race (one other : Task)
  deriving DecidableEq

namespace Task

/-- The end of a subtask is recorded, and its caller hears of it in turn, as of any effect. -/
def subtask (id : Nat) (inner : Task) : Task := sequence inner (call id 0)

def waitsFor : Task → List Nat
  | waiting id => [id]
  | sequence first _ => first.waitsFor
  | gather one other | race one other => one.waitsFor ++ other.waitsFor
  | _ => []

/-- Go on as far as it can, once the effect `ended` has. Gives the task that is left, and the steps on the way. -/
def proceed (memory : Nat) (ended : Option Nat) : Task → Task × List (Option Act)
  | call id thinking => (waiting id, List.replicate thinking none ++ [some (.ask id memory)])
  | waiting id => (if ended = some id then done else waiting id, [])
  | done => (done, [])
  | sequence first second =>
    let (first, steps) := first.proceed memory ended
    let (next, more) := second.proceed memory none
    if first = done then (next, steps ++ more) else (sequence first second, steps)
  | gather one other =>
    let ((one, steps), (other, more)) := (one.proceed memory ended, other.proceed memory ended)
    (if one = done ∧ other = done then done else gather one other, steps ++ more)
  | race one other =>
    let ((one, steps), (other, more)) := (one.proceed memory ended, other.proceed memory ended)
    if one = done ∨ other = done then (done, steps ++ more ++ (race one other).waitsFor.map (some <| .cancel ·))
    else (race one other, steps ++ more)

/-- Its tasks share one memory, a digest of the outcomes in the order in which they were heard. -/
def toBody (task : Task) : Body (Task × Nat × List (Option Act)) :=
  let react (task : Task) (memory : Nat) (ended : Option Nat) :=
    let (left, steps) := task.proceed memory ended
    (left, memory, if left = done then steps ++ [some (.finish memory)] else steps)
  { start := react task 0 none
    next := fun (task, memory, steps) => steps.head?.map (·, task, memory, steps.tail)
    hear := fun (task, memory, steps) id value =>
      if id ∈ task.waitsFor then react task ((31 * memory + id + value + 1) % 1009) id else (task, memory, steps) }

end Task

end Shepherd.Concurrent
