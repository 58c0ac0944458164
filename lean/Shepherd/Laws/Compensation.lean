import Shepherd.Lemmas.Reach
import Shepherd.Lemmas.Step

/-! Law 9: compensations. -/

namespace Shepherd

open Store

variable {env : Env} {store : Store} {scope : Scope} {number : Nat} {action : Action}

private theorem planned_compensations :
    (store.plan env scope number action).2.compensate.Pairwise (· > ·) ∧
      ∀ id ∈ (store.plan env scope number action).2.compensate, id ∉ store.compensated := by
  have undone (after) : (store.undo scope number after).2.compensate.Pairwise (· > ·) ∧
      ∀ id ∈ (store.undo scope number after).2.compensate, id ∉ store.compensated :=
    ⟨(Trace.reach_descends.filter _).filter _, by simp +contextual [undo]⟩
  cases action <;> simp only [plan, emit, run, resume, replay, merge] <;> (repeat' split) <;>
    first | exact undone _ | simp

/-- Law 9. The compensations of any one operation run from the latest call to the earliest, and are all new. -/
theorem compensations_run_in_reverse (env : Env) (store : Store) (op : Op) :
    ∃ ran, (store.step env op).2.compensated = store.compensated ++ ran ∧ ran.Pairwise (· > ·) ∧
      ∀ id ∈ ran, id ∉ store.compensated := by
  unfold step
  split
  · exact ⟨[], by simp⟩
  · exact ⟨_, rfl, planned_compensations⟩

/-- Law 9. No call is compensated twice, however its commit is forked, merged, reverted to and discarded. -/
theorem compensations_run_once (env : Env) (files : Tree) (ops : List Op) :
    ((init files).after env ops).compensated.Nodup := by
  suffices ∀ store : Store, store.compensated.Nodup → (store.after env ops).compensated.Nodup from
    this _ List.nodup_nil
  induction ops with
  | nil => exact fun _ once => once
  | cons op later ih =>
    refine fun store once => ih _ ?_
    obtain ⟨ran, grown, reverse, new⟩ := compensations_run_in_reverse env store op
    rw [grown]
    exact List.nodup_append.mpr ⟨once, reverse.imp Nat.ne_of_gt, by grind⟩

/--
Law 9. After a revert or a discard, the compensated calls are those from before, and exactly the compensable
calls that the scope included and that no live scope includes now.
-/
theorem abandoned_calls_are_compensated (found : store.scopes[number]? = some scope) (live : scope.live = true)
    (undoing : action = .discard ∨ ∃ commit < store.trace.length, action = .revert commit) (id : CommitId) :
    let next := (store.step env ⟨number, action⟩).2
    id ∈ next.compensated ↔ id ∈ store.compensated ∨
      store.trace.tookEffect .compensable id ∧ store.trace.Includes scope.head id ∧
        ∀ other ∈ next.scopes, other.live → ¬ store.trace.Includes other.head id := by
  have undone (after : Scope) :
      id ∈ (store.apply number (store.undo scope number after).2).compensated ↔ id ∈ store.compensated ∨
        store.trace.tookEffect .compensable id ∧ store.trace.Includes scope.head id ∧
          ∀ other ∈ store.scopes.set number after, other.live → ¬ store.trace.Includes other.head id := by
    simp only [apply, undo, List.mem_append, List.mem_filter, Trace.mem_reach, List.mem_map, List.mem_singleton,
      Bool.and_eq_true, decide_eq_true_eq]
    generalize store.scopes.set number after = scopes
    grind
  rcases undoing with rfl | ⟨commit, known, rfl⟩
  · simp only [step_of_found found, plan, if_pos live]
    exact undone _
  · simp only [step_of_found found, plan, if_pos (Bool.and_eq_true_iff.mpr ⟨live, decide_eq_true known⟩)]
    exact undone _

end Shepherd
