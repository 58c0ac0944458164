import Shepherd.Lemmas.Machine
import Shepherd.Lemmas.Step

/-! Law 7: watchers and interceptors. -/

namespace Shepherd

open Store

variable {env : Env} {store : Store} {scope : Scope} {number : Nat}

private theorem step_watch {op : Op} (watch : op.isWatch = true) : (store.step env op).2 = store := by
  obtain ⟨number, action⟩ := op
  cases action <;> cases watch
  cases found : store.scopes[number]? <;> simp [step, found, plan, apply_nothing]

/-- Law 7. Take away every watcher, present and future: all other answers, and the store, are the same. -/
theorem watching_changes_nothing (env : Env) (store : Store) (watchers : List Watcher) (ops : List Op) :
    let watched := World.play env ⟨store, watchers⟩ ops
    let alone := World.play env ⟨store, []⟩ (ops.filter (!·.isWatch))
    watched.1.filter (!·.1.isWatch) = alone.1 ∧ watched.2.toStore = alone.2.toStore := by
  induction ops generalizing store watchers with
  | nil => exact ⟨rfl, rfl⟩
  | cons op later ih =>
    cases watch : op.isWatch
    · simpa [World.play, World.step, watch] using ih _ _
    · simpa [World.play, World.step, watch, step_watch watch] using ih _ _

/-- The laws about `Store.after` are laws about the worlds that the comparison runs. -/
theorem worlds_hold_stores (env : Env) (world : World) (ops : List Op) :
    (world.play env ops).2.toStore = world.toStore.after env ops := by
  induction ops generalizing world with
  | nil => rfl
  | cons op later ih => exact ih _

/-- Law 7. A handler that only looks, wherever it stands among the others, leaves no mark on any run. -/
theorem looking_changes_nothing (oracle : Oracle) (outer inner : List Handler) (state : State) (task : Program) :
    execute oracle (outer ++ (fun _ => none) :: inner) state task = execute oracle (outer ++ inner) state task := by
  have same (intent) : consult (outer ++ (fun _ => none) :: inner) intent = consult (outer ++ inner) intent := by
    induction outer generalizing intent <;> simp_all [consult]
  induction task generalizing oracle state <;> simp_all [execute, complete]

private theorem settle_denied {oracle state handlers intent} (denied : .deny ∈ consult handlers intent) :
    settle oracle state intent (consult handlers intent) = ⟨.error .denied, state, none⟩ := by
  induction handlers generalizing intent with
  | nil => cases denied
  | cons handler inner ih => rcases h : handler intent with _ | _ | _ | _ <;> simp_all [consult, settle]

/-- Law 7. An intent that any handler denies, even after rewrites, is not performed and changes no file. -/
theorem denied_intent_changes_nothing {intent : Intent} (found : store.scopes[number]? = some scope)
    (live : scope.live = true) (denied : .deny ∈ consult scope.handlers intent) :
    let emitted := store.step env ⟨number, .emit intent⟩
    emitted.1 = .result (.error .denied) ∧ emitted.2.stateOf number = store.stateOf number ∧
      emitted.2.trace.effects = store.trace.effects := by
  simp [step_of_found found, plan, live, emit, stateOf_apply (lt_of_found found), stateAfter, settle_denied denied]
  simp [stateOf, view, found]

/-- Law 7. The same holds anywhere inside a task: a denial is followed by its error, with nothing performed. -/
theorem denial_in_a_task_changes_nothing (run : TaskRun) {before after : List Step} {note : Step} {verdicts}
    (steps : run.whole.steps = before ++ note :: after) (noted : note.event = .intercept verdicts)
    (denied : .deny ∈ verdicts) :
    note = ⟨.intercept verdicts, stateAfter run.state before, none⟩ ∧
    after.head? = some ⟨.outcome (.error .denied), stateAfter run.state before, none⟩ := by
  obtain ⟨point, _, rest⟩ := cut_run (point := .ready run.task) (result := run.whole.result)
    (show run.whole = ⟨before ++ note :: after, _⟩ by rw [← steps])
  obtain ⟨_, moved, rest⟩ := next_of_carryOn rest
  unfold Point.next at moved
  (repeat' split at moved) <;> cases moved <;> cases noted
  simp only [carryOn, complete, Run.behind, Run.mk.injEq] at rest
  simp [← rest.1, List.ne_nil_of_mem denied, settle_denied denied]

end Shepherd
