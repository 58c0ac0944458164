import Shepherd.Spec.World

/-! The terms in which the laws are stated. No operation depends on anything here. -/

namespace Shepherd

/-- Every head and parent is in the trace. It holds at the start and after every operation. -/
structure Store.Valid (store : Store) : Prop where
  heads : ∀ scope ∈ store.scopes, scope.head < store.trace.length
  parents : ∀ commit ∈ store.trace, commit.parent < store.trace.length

/-- All that can be seen of a scope. -/
structure View where
  scope : Scope
  state : State
  log : List Entry

def Store.view (store : Store) (number : Nat) : Option View :=
  store.scopes[number]?.map fun scope => ⟨scope, store.trace.state scope.head, store.trace.log scope.head⟩

def Store.stateOf (store : Store) (number : Nat) : Option State := (store.view number).map (·.state)

/-- The events and states of a scope's log, which are what its commit ids are hashes of. -/
def Store.history (store : Store) (number : Nat) : Option (List Step) :=
  (store.view number).map (·.log.map (·.toStep))

/-- `trace.Includes head id`: the commit is `head`, or lies behind it by descent or by merge. -/
inductive Trace.Includes (trace : Trace) : CommitId → CommitId → Prop where
  | self {head : Nat} : head < trace.length → Includes trace head head
  | parent {head parent id : Nat} {commit : Commit} :
    trace.commit? head = some commit → parent ∈ commit.parents → parent < head →
    Includes trace parent id → Includes trace head id

/-- What becomes of an intent when nothing is recorded: an outcome with no effect, or an effect to perform. -/
def gate : List Handler → Intent → Outcome ⊕ Intent
  | [], intent => .inr intent
  | handler :: inner, intent =>
    match handler intent with
    | none => gate inner intent
    | some .deny => .inl (.error .denied)
    | some (.answer outcome) => .inl outcome
    | some (.rewrite other) => gate inner other

/-- `Direct handlers oracle state task result final effects`: running a task with no trace at all. -/
inductive Direct (handlers : List Handler) : Oracle → State → Program → Outcome → State → List Intent → Prop where
  | done {oracle state result} : Direct handlers oracle state (.done result) result state []
  | stopped {oracle state intent next outcome result final effects} :
    gate handlers intent = .inl outcome →
    Direct handlers oracle state (next outcome) result final effects →
    Direct handlers oracle state (.perform intent next) result final effects
  | performed {oracle state intent next effect result final effects} :
    gate handlers intent = .inr effect →
    Direct handlers (Oracle.after oracle [effect]) (oracle [] state effect).1 (next (oracle [] state effect).2)
      result final effects →
    Direct handlers oracle state (.perform intent next) result final (effect :: effects)

def Oracle.givesStep (oracle : Oracle) (state : State) (step : Step) : Bool :=
  match step.performed, step.event with
  | some effect, .outcome outcome => oracle [] state effect = (step.state, outcome)
  | _, _ => true

/-- Asked for the effects of these steps in turn, the oracle gives the outcomes and states that they hold. -/
def Oracle.gives (oracle : Oracle) (state : State) : List Step → Bool
  | [] => true
  | step :: later => oracle.givesStep state step && (oracle.after step.performed.toList).gives step.state later

/-- The oracle that hands out the outcomes of these steps, whatever it is asked, and then goes on as `live`. -/
def Oracle.scripted (live : Oracle) : List Step → Oracle
  | [] => live
  | step :: later =>
    match step.performed with
    | none => live.scripted later
    | some _ => fun
      | _ :: past => live.scripted later past
      | [] => fun _ _ => (step.state, match step.event with | .outcome outcome => outcome | _ => .value [])

/-- The running of any task in any live scope of any store. -/
structure TaskRun where
  env : Env
  store : Store
  number : Nat
  scope : Scope
  task : Program
  found : store.scopes[number]? = some scope
  live : scope.live = true

namespace TaskRun

variable (run : TaskRun)

def state : State := run.store.trace.state run.scope.head

def whole : Run := execute (run.store.oracle run.env) run.scope.handlers run.state run.task

/-- The scope's history up to and including the task's start. -/
def opening : List Step := (run.store.trace.log run.scope.head).map (·.toStep) ++ [⟨.start, run.state, none⟩]

/-- The commit that lies so many steps after the task's start. -/
def commit (count : Nat) : CommitId := run.store.trace.length + count

/-- Any commit of the run but a final failure, since resuming there means trying again. -/
abbrev Resumable (count : Nat) : Prop :=
  count < run.whole.steps.length ∨ count = run.whole.steps.length ∧ (Event.finish run.whole.result).isFailure = false

/-- The store after the run and any further operations. -/
def andThen (ops : List Op) : Store := run.store.after run.env (⟨run.number, .run run.task⟩ :: ops)

end TaskRun

def Event.request? : Event → Option (List Message)
  | .intent (.ask request) => some request
  | _ => none

def requestsOf (steps : List Step) : List (List Message) := (steps.map (·.event)).filterMap (·.request?)

/-- The scope's files after merging these commits in turn, or `none` if one of the merges fails. -/
def Store.mergeAll (env : Env) (store : Store) (number : Nat) : List CommitId → Option Tree
  | [] => (store.stateOf number).map (·.files)
  | source :: later =>
    match store.step env ⟨number, .merge source⟩ with
    | (.merged _, next) => next.mergeAll env number later
    | _ => none

/-- Two commits that `head` has yet to merge, that both left it at `point`, and that share nothing since. -/
structure Trace.Siblings (trace : Trace) (head point one other : CommitId) : Prop where
  each : ∀ id ∈ [one, other],
    id < trace.length ∧ ¬ trace.Includes head id ∧ meetingPoints trace [head] [id] = [point]
  apart : ∀ id, trace.Includes one id → trace.Includes other id → trace.Includes head id

/-- No path was changed by both. -/
def DisjointChanges (base one other : Tree) : Prop :=
  ∀ path, one.find path = base.find path ∨ other.find path = base.find path

end Shepherd
