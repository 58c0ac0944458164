import Shepherd.Lemmas.Trace

/-! What holds of every operation. -/

namespace Shepherd.Store

variable {env : Env} {store : Store} {scope : Scope} {number : Nat} {action : Action} {change : Change}

theorem step_of_found (found : store.scopes[number]? = some scope) :
    store.step env ⟨number, action⟩ =
      ((store.plan env scope number action).1, store.apply number (store.plan env scope number action).2) := by
  simp [step, found]

theorem lt_of_found (found : store.scopes[number]? = some scope) : number < store.scopes.length :=
  (List.getElem?_eq_some_iff.mp found).1

theorem apply_nothing (found : store.scopes[number]? = some scope) : store.apply number { scope } = store := by
  have same : store.scopes.set number scope = store.scopes := by
    obtain ⟨_, rfl⟩ := List.getElem?_eq_some_iff.mp found
    exact List.set_getElem_self _
  simp [apply, Trace.extend, same]

/-- The scope that a change is to, once it has been made. -/
theorem view_apply (known : number < store.scopes.length) :
    (store.apply number change).view (if change.isNew then store.scopes.length else number) =
      some ⟨{ change.scope with head := (store.trace.extend change.scope.head change.author change.steps).2 },
        stateAfter (store.trace.state change.scope.head) change.steps,
        store.trace.log change.scope.head ++
          entriesOf store.trace.length change.scope.head change.author change.steps⟩ := by
  cases h : change.isNew <;> simp [view, apply, h, known]

theorem history_apply (known : number < store.scopes.length) :
    (store.apply number change).history (if change.isNew then store.scopes.length else number) =
      some ((store.trace.log change.scope.head).map (·.toStep) ++ change.steps) := by
  simp [history, view_apply known]

theorem stateOf_apply (known : number < store.scopes.length) (old : change.isNew = false) :
    (store.apply number change).stateOf number =
      some (stateAfter (store.trace.state change.scope.head) change.steps) := by
  have := view_apply (change := change) known
  simp_all [stateOf]

@[simp] theorem effects_apply :
    (store.apply number change).trace.effects = store.trace.effects ++ effectsOf change.steps := by
  simp [apply]

theorem suffix_step {op} : store.trace <:+ (store.step env op).2.trace := by
  unfold step
  split
  · exact List.suffix_refl _
  · exact Trace.suffix_extend

theorem suffix_after {ops} : store.trace <:+ (store.after env ops).trace := by
  induction ops generalizing store with
  | nil => exact List.suffix_refl _
  | cons op later ih => exact suffix_step.trans ih

theorem scopes_step {op : Op} (known : number < store.scopes.length) (other : op.scope ≠ number) :
    (store.step env op).2.scopes[number]? = store.scopes[number]? := by
  grind [step, apply]

theorem scopes_after {ops : List Op} (found : store.scopes[number]? = some scope)
    (others : ∀ op ∈ ops, op.scope ≠ number) : (store.after env ops).scopes[number]? = some scope := by
  induction ops generalizing store with
  | nil => exact found
  | cons op later ih =>
    exact ih ((scopes_step (lt_of_found found) (others op (by simp))).trans found) (by grind)

theorem head_replay {task} (valid : store.Valid) (known : scope.head < store.trace.length) :
    (store.replay env scope task).2.scope.head < store.trace.length := by
  unfold replay
  split
  · exact known
  · next whole last =>
    have inLog : ∀ entry ∈ whole.start :: whole.forReplay.entries, entry ∈ store.trace.log scope.head := by
      have := mem_records (List.mem_of_getLast? last)
      have := @List.dropLast_subset _ whole.entries
      have := @List.mem_of_getLast? _ whole.entries
      grind [Record.forReplay]
    simp only
    generalize Prod.fst (follow _ _) = count
    cases h : whole.forReplay.entries[count]? with
    | some entry => exact valid.parents _ (Trace.mem_log (inLog entry (by grind))).1
    | none =>
      refine (Trace.mem_log (inLog whole.forReplay.last ?_)).2
      unfold Record.last
      cases h : whole.forReplay.entries.getLast? with
      | none => simp [Record.forReplay]
      | some entry => simp [List.mem_of_getLast? h]

theorem head_plan (valid : store.Valid) (known : scope.head < store.trace.length) :
    (store.plan env scope number action).2.scope.head < store.trace.length := by
  cases action with
  | replay task => exact head_replay valid known
  | _ => simp only [plan, emit, run, resume, merge, undo] <;> (repeat' split) <;> simp_all

theorem valid_step {op} (valid : store.Valid) : (store.step env op).2.Valid := by
  unfold step
  split
  · exact valid
  · next scope found =>
    have known := head_plan (env := env) (number := op.scope) (action := op.action) valid
      (valid.heads scope (List.mem_of_getElem? found))
    simp only
    generalize (store.plan env scope op.scope op.action).2 = change at known
    refine ⟨fun each mem => ?_, Trace.parents_extend known valid.parents⟩
    have new := Trace.head_extend_lt (author := change.author) (steps := change.steps) known
    have old := valid.heads each
    simp only [apply, Trace.length_extend] at mem ⊢
    split at mem
    · grind
    · rcases List.mem_or_eq_of_mem_set mem with h | h <;> grind

theorem valid_after {ops} (valid : store.Valid) : (store.after env ops).Valid := by
  induction ops generalizing store with
  | nil => exact valid
  | cons op later ih => exact ih (valid_step valid)

end Shepherd.Store
