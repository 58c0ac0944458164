import Shepherd.Lemmas.Step

/-! Laws 1 to 3: the trace, forks and reverts. -/

namespace Shepherd

open Store

variable {env : Env} {store : Store} {scope : Scope} {number : Nat} {id : CommitId}

/-- Whatever is done to whatever project, the store is valid. Other laws assume that. -/
theorem every_store_is_valid (env : Env) (files : Tree) (ops : List Op) : ((init files).after env ops).Valid :=
  valid_after ⟨by simp [init], by simp [init]⟩

/-- Law 1. Operations only add commits. -/
theorem trace_only_grows (env : Env) (store : Store) (ops : List Op) :
    ∃ newer, (store.after env ops).trace = newer ++ store.trace :=
  suffix_after.imp fun _ => Eq.symm

/-- Law 1. A commit has the same event, files, shell and log for good. -/
theorem commits_never_change (ops : List Op) (known : id < store.trace.length) :
    (store.after env ops).trace.commit? id = store.trace.commit? id ∧
    (store.after env ops).trace.state id = store.trace.state id ∧
    (store.after env ops).trace.log id = store.trace.log id :=
  ⟨Trace.commit?_of_suffix suffix_after known, Trace.state_of_suffix suffix_after known,
    Trace.log_of_suffix suffix_after known⟩

/-- Law 2. However much later it is made, a fork has its commit's state and log, and its parent's handlers. -/
theorem fork_starts_at_its_commit (ops : List Op) (known : id < store.trace.length)
    (found : (store.after env ops).scopes[number]? = some scope) :
    ((store.after env ops).step env ⟨number, .fork id⟩).2.view (store.after env ops).scopes.length =
      some ⟨{ head := id, handlers := scope.handlers }, store.trace.state id, store.trace.log id⟩ := by
  obtain ⟨_, state, log⟩ := commits_never_change (env := env) ops known
  have still := Nat.lt_of_lt_of_le known (suffix_after (env := env) (ops := ops)).length_le
  simp [step_of_found found, plan, still, view, apply, Trace.extend, state, log]

/-- Law 2. Nothing that is done in other scopes, however many there are, changes a scope. -/
theorem scopes_are_isolated {ops : List Op} (valid : store.Valid) (known : number < store.scopes.length)
    (others : ∀ op ∈ ops, op.scope ≠ number) : (store.after env ops).view number = store.view number := by
  have found := List.getElem?_eq_getElem known
  obtain ⟨_, state, log⟩ := commits_never_change (env := env) ops (valid.heads _ (List.getElem_mem known))
  simp [view, scopes_after found others, found, state, log]

/-- Law 2. Fork, do anything in the fork and in its own forks, discard it: the parent is as it was. -/
theorem discarded_fork_leaves_no_mark {ops : List Op} (valid : store.Valid)
    (found : store.scopes[number]? = some scope) (inside : ∀ op ∈ ops, store.scopes.length ≤ op.scope) :
    (store.after env (⟨number, .fork id⟩ :: ops ++ [⟨store.scopes.length, .discard⟩])).view number =
      store.view number := by
  have known := lt_of_found found
  have forked : (store.step env ⟨number, .fork id⟩).2.view number = store.view number ∧
      number < (store.step env ⟨number, .fork id⟩).2.scopes.length := by
    simp only [step_of_found found, plan]
    split
    · simp [view, apply, Trace.extend, List.getElem?_append_left known]; omega
    · simp [apply_nothing found, known]
  exact (scopes_are_isolated (valid_step valid) forked.2 (by simp only [List.append_eq]; grind)).trans forked.1

/-- Law 3. However much later it is made, a revert gives the commit's state and log, and performs nothing. -/
theorem revert_restores_its_commit (ops : List Op) (known : id < store.trace.length)
    (found : (store.after env ops).scopes[number]? = some scope) (live : scope.live = true) :
    let reverted := ((store.after env ops).step env ⟨number, .revert id⟩).2
    reverted.view number = some ⟨{ scope with head := id }, store.trace.state id, store.trace.log id⟩ ∧
    reverted.trace = (store.after env ops).trace := by
  obtain ⟨_, state, log⟩ := commits_never_change (env := env) ops known
  have still := Nat.lt_of_lt_of_le known (suffix_after (env := env) (ops := ops)).length_le
  simp [step_of_found found, plan, still, live, undo, view, apply, Trace.extend, state, log, lt_of_found found]

/-- Law 3. Reverting to the old head puts every scope back, and repeats no effect. -/
theorem revert_can_be_undone (valid : store.Valid) (found : store.scopes[number]? = some scope)
    (live : scope.live = true) (known : id < store.trace.length) :
    let back := store.after env [⟨number, .revert id⟩, ⟨number, .revert scope.head⟩]
    back.scopes = store.scopes ∧ back.trace = store.trace := by
  have head := valid.heads scope (List.mem_of_getElem? found)
  obtain ⟨lt, same⟩ := List.getElem?_eq_some_iff.mp found
  simp [after, step, plan, known, live, undo, apply, Trace.extend, lt, same, head]
  grind [List.set_getElem_self, cases Scope]

end Shepherd
