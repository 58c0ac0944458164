import Shepherd.Spec.Merge

/-! Scopes, and the operations on them. `World.step` is what the laws are about and what the comparison runs. -/

namespace Shepherd

/-- What the runtime does not decide itself. The laws hold for every choice. -/
structure Env where
  oracle : Oracle
  lines : LineMerge

/-- A branch. It is `live` until it is discarded. -/
structure Scope where
  head : CommitId
  handlers : List Handler := []
  live : Bool := true

/-- `compensated` lists the outcomes whose compensation has run, in the order in which they ran. -/
structure Store where
  trace : Trace
  scopes : List Scope
  compensated : List CommitId := []

inductive Action where
  | emit (intent : Intent)
  | run (task : Program)
  | resume (task : Option Program)
  | replay (task : Option Program)
  | fork (commit : CommitId)
  | merge (source : CommitId)
  | revert (commit : CommitId)
  | discard
  | intercept (handler : Handler)
  | watch

/-- An action on the scope of that number. Scopes are numbered in the order of their making. -/
structure Op where
  scope : Nat
  action : Action

inductive Answer where
  | done
  | result (outcome : Outcome)
  | replayed (outcome : Outcome) (divergedAt : Option CommitId)
  | merged (paths : List Path)
  | conflict (paths : List Path)
  | undone (compensated irreversible alreadyCompensated : List CommitId)
  | diverged
  | refused
  /-- A merge whose base conflicts with itself. The runtime goes on with conflict markers in the base. -/
  | notModelled
  deriving DecidableEq

/-- What an operation comes to: the scope that it acts on, or a new one, becomes `scope` and records `steps`. -/
structure Change where
  scope : Scope
  isNew : Bool := false
  steps : List Step := []
  author : Option Author := none
  compensate : List CommitId := []

/-- Whether the commit is the outcome of a call of a tool of this tier that took effect. -/
def Trace.tookEffect (trace : Trace) (tier : Tier) (id : CommitId) : Bool :=
  match trace.commit? id with
  | some { event := .outcome (.value _), performed := some (.tool called _), .. } => called = tier
  | _ => false

namespace Store

variable (env : Env) (store : Store) (scope : Scope)

def oracle : Oracle := env.oracle.after store.trace.effects

def emit (intent : Intent) : Answer × Change :=
  let state := store.trace.state scope.head
  let effect := complete (store.oracle env) scope.handlers state intent []
  (.result effect.2.outcome, { scope, steps := ⟨.intent intent, state, none⟩ :: effect.1 })

def run (task : Program) : Answer × Change :=
  let state := store.trace.state scope.head
  let run := execute (store.oracle env) scope.handlers state task
  (.result run.result,
    { scope, steps := ⟨.start, state, none⟩ :: run.steps, author := some ⟨store.trace.length, task⟩ })

def resume (task : Option Program) : Answer × Change :=
  match unfinished (store.trace.log scope.head) scope.head with
  | none => (.refused, { scope })
  | some whole =>
    let record := whole.forResume
    let code := task.getD record.code
    let followed := follow (.ready code) record.events
    if followed.1 < record.entries.length then (.diverged, { scope })
    else
      let run := carryOn (store.oracle env) scope.handlers (store.trace.state scope.head) followed.2
      (.result run.result, { scope, steps := run.steps, author := some ⟨record.start.id, code⟩ })

def replay (task : Option Program) : Answer × Change :=
  match (records (store.trace.log scope.head)).getLast? with
  | none => (.refused, { scope })
  | some whole =>
    let record := whole.forReplay
    let code := task.getD record.code
    let followed := follow (.ready code) record.events
    let differing := record.entries[followed.1]?
    let head := (differing.map (·.parent)).getD record.last.id
    let run := carryOn (store.oracle env) scope.handlers (store.trace.state head) followed.2
    (.replayed run.result (differing.map (·.id)),
      { scope := { head, handlers := scope.handlers }, isNew := true, steps := run.steps,
        author := some ⟨record.start.id, code⟩ })

def merge (source : CommitId) : Answer × Change :=
  let ours := store.trace.state scope.head
  let points := (meetingPoints store.trace [scope.head] [source]).reverse
  if source ∈ store.trace.reach [scope.head] then (.merged [], { scope })
  else match baseTree env.lines store.trace source points with
    | none => (.notModelled, { scope })
    | some base =>
      match mergeTrees env.lines base ours.files (store.trace.state source).files with
      | .error paths => (.conflict paths, { scope })
      | .ok files =>
        (.merged (changedPaths ours.files files), { scope, steps := [⟨.merge source, { ours with files }, none⟩] })

/-- Make the scope of that number into `after`, and compensate the calls that this leaves in no live branch. -/
def undo (number : Nat) (after : Scope) : Answer × Change :=
  let heads := ((store.scopes.set number after).filter (·.live)).map (·.head)
  let abandoned := (store.trace.reach [scope.head]).filter (· ∉ store.trace.reach heads)
  let compensate := abandoned.filter fun id => store.trace.tookEffect .compensable id && id ∉ store.compensated
  let already := if after.live then (store.trace.reach [after.head]).filter (· ∈ store.compensated) else []
  (.undone compensate (abandoned.filter (store.trace.tookEffect .irreversible)) already,
    { scope := after, compensate })

/-- A discarded scope can still be forked and replayed, since that only reads it. -/
def plan (number : Nat) (action : Action) : Answer × Change :=
  let provided (allowed : Bool) (planned : Answer × Change) := if allowed then planned else (.refused, { scope })
  let known (id : CommitId) : Bool := id < store.trace.length
  match action with
  | .emit intent => provided scope.live (store.emit env scope intent)
  | .run task => provided scope.live (store.run env scope task)
  | .resume task => provided scope.live (store.resume env scope task)
  | .replay task => store.replay env scope task
  | .fork head => provided (known head) (.done, { scope := { head, handlers := scope.handlers }, isNew := true })
  | .merge source => provided (scope.live && known source) (store.merge env scope source)
  | .revert head => provided (scope.live && known head) (store.undo scope number { scope with head })
  | .discard => provided scope.live (store.undo scope number { scope with live := false })
  | .intercept handler => (.done, { scope := { scope with handlers := scope.handlers ++ [handler] } })
  | .watch => (.done, { scope })

def apply (number : Nat) (change : Change) : Store :=
  let extended := store.trace.extend change.scope.head change.author change.steps
  let scope := { change.scope with head := extended.2 }
  { trace := extended.1
    scopes := if change.isNew then store.scopes ++ [scope] else store.scopes.set number scope
    compensated := store.compensated ++ change.compensate }

def step (op : Op) : Answer × Store :=
  match store.scopes[op.scope]? with
  | none => (.refused, store)
  | some scope =>
    let planned := store.plan env scope op.scope op.action
    (planned.1, store.apply op.scope planned.2)

/-- The store after these operations. -/
def after (store : Store) : List Op → Store
  | [] => store
  | op :: later => after (store.step env op).2 later

/-- One scope, on the import of a project. -/
def init (files : Tree) : Store :=
  { trace := [{ event := .imported, state := { files }, parent := 0 }], scopes := [{ head := 0 }] }

end Store

structure Watcher where
  scope : Nat
  seen : List CommitId := []

structure World extends Store where
  watchers : List Watcher := []

def Op.isWatch (op : Op) : Bool := op.action matches .watch

/-- An operation, and the delivery of its commits to those who watch the scope that made them. -/
def World.step (env : Env) (world : World) (op : Op) : Answer × World :=
  let stepped := world.toStore.step env op
  let made := List.range' world.trace.length (stepped.2.trace.length - world.trace.length)
  let maker := if stepped.2.scopes.length = world.scopes.length then op.scope else world.scopes.length
  let told := world.watchers.map fun each =>
    if each.scope = maker then { each with seen := each.seen ++ made } else each
  (stepped.1, ⟨stepped.2, if op.isWatch then told ++ [{ scope := op.scope }] else told⟩)

/-- Each operation with its answer, and the world at the end. -/
def World.play (env : Env) (world : World) : List Op → List (Op × Answer) × World
  | [] => ([], world)
  | op :: later =>
    let stepped := world.step env op
    let rest := World.play env stepped.2 later
    ((op, stepped.1) :: rest.1, rest.2)

end Shepherd
