import Shepherd.Lemmas.Records

/-! Laws 4 to 6: running, resuming and replaying. -/

namespace Shepherd

open Store

variable (run : TaskRun) {env : Env} {ops : List Op} {number count : Nat}

/--
Law 4. A task run with no trace has a result, a final state and a sequence of effects exactly when running it
in a scope has those.
-/
theorem recording_changes_nothing (result : Outcome) (final : State) (effects : List Intent) :
    Direct run.scope.handlers (run.store.oracle run.env) run.state run.task result final effects ↔
      let recorded := run.store.step run.env ⟨run.number, .run run.task⟩
      recorded.1 = .result result ∧ recorded.2.stateOf run.number = some final ∧
      recorded.2.trace.effects = run.store.trace.effects ++ effects := by
  simp [direct_iff_execute, run.step_eq, stateOf_apply (lt_of_found run.found), stateAfter, TaskRun.whole]

/-- What laws 5, 6 and 10 call the whole run is what the scope's log holds after it. -/
theorem run_records_its_steps :
    (run.andThen []).history run.number = some (run.opening ++ run.whole.steps) := by
  simp only [TaskRun.andThen, after, run.step_eq]
  exact (history_apply (lt_of_found run.found)).trans (by simp [TaskRun.opening])

/--
Law 5. Take any scope that a fork or a revert has put at any commit of a run, with any handlers
and in any environment. Resuming it keeps the recorded steps, and performs only the effects of the steps that
it adds. Those go on from the record: with it, they are a sequence that the task accepts to its end.
-/
theorem resume_repeats_nothing {handlers} (inside : run.Resumable count)
    (found : (run.andThen ops).scopes[number]? = some { head := run.commit count, handlers }) :
    let resumed := (run.andThen ops).step env ⟨number, .resume none⟩
    ∃ added result, resumed.1 = .result result ∧
      resumed.2.history number = some (run.opening ++ (run.whole.steps.take count ++ added)) ∧
      resumed.2.trace.effects = (run.andThen ops).trace.effects ++ effectsOf added ∧
      follow (.ready run.task) ((run.whole.steps.take count ++ added).map (·.event)) =
        ((run.whole.steps.take count ++ added).length, .ended result) := by
  obtain ⟨point, accepted, _⟩ := cut_run (run.cut count)
  obtain ⟨answer, history, effects⟩ := run.resume_at_commit (env := env) inside found accepted
  refine ⟨_, _, answer, history, effects, follow_of_acceptAll ?_⟩
  rw [acceptAll_append, accepted]
  exact acceptAll_carryOn

/--
Law 5. If the scope has the run's handlers and the later effects come out as they did before, resuming gives the
same result and the same history, and performs exactly the effects that came after the commit.
-/
theorem resume_gives_the_same_run (inside : run.Resumable count)
    (found : (run.andThen ops).scopes[number]? = some { head := run.commit count, handlers := run.scope.handlers })
    (same : ((run.andThen ops).oracle env).gives
      (stateAfter run.state (run.whole.steps.take count)) (run.whole.steps.drop count) = true) :
    let resumed := (run.andThen ops).step env ⟨number, .resume none⟩
    resumed.1 = .result run.whole.result ∧
    resumed.2.history number = some (run.opening ++ run.whole.steps) ∧
    resumed.2.trace.effects = (run.andThen ops).trace.effects ++ effectsOf (run.whole.steps.drop count) := by
  obtain ⟨point, accepted, rest⟩ := cut_run (run.cut count)
  simpa [carryOn_of_gives rest same] using run.resume_at_commit (env := env) inside found accepted

/--
Law 6. Replay any edited task against a run, or against its first `count` steps. The new scope has the history
and result of a full run of that task, which gets the recorded outcomes for the `shared` steps and live ones
after. The next recorded step, if there is one, is the first that differs, and is the one reported. Only the
effects from there on are performed.
-/
theorem replay_equals_a_full_run {scope : Scope} (edited : Program) (inside : count ≤ run.whole.steps.length)
    (found : (run.andThen ops).scopes[number]? = some scope) (head : scope.head = run.commit count)
    (handlers : scope.handlers = run.scope.handlers) :
    ∃ shared ≤ count,
      let oracle := ((run.andThen ops).oracle env).scripted (run.whole.steps.take shared)
      let full := execute oracle scope.handlers run.state edited
      let replayed := (run.andThen ops).step env ⟨number, .replay (some edited)⟩
      replayed.1 = .replayed full.result (if shared < count then some (run.commit (shared + 1)) else none) ∧
      replayed.2.history (run.andThen ops).scopes.length = some (run.opening ++ full.steps) ∧
      replayed.2.trace.effects = (run.andThen ops).trace.effects ++ effectsOf (full.steps.drop shared) ∧
      full.steps.take shared = run.whole.steps.take shared ∧
      (shared < count → full.steps[shared]?.map (·.event) ≠ run.whole.steps[shared]?.map (·.event)) := by
  rcases followed : follow (.ready edited) ((run.whole.steps.take count).map (·.event)) with ⟨shared, point⟩
  obtain ⟨within, accepted, refused⟩ := acceptAll_of_follow followed
  replace within : shared ≤ count := by simp at within; omega
  have length : (run.whole.steps.take shared).length = shared := by simp; omega
  rw [List.take_take, Nat.min_eq_left within] at accepted
  have full := join_run (twin := .ready edited) (run.cut shared) rfl accepted
    (scripted_gives (oracle := (run.andThen ops).oracle env))
  rw [scripted_after, ← handlers, carryOn] at full
  obtain ⟨answer, history, effects⟩ := run.replay_at_commit (env := env) inside found head followed
  refine ⟨shared, within, ?_⟩
  simp only [full, Run.behind, List.drop_left' length, List.take_left' length]
  refine ⟨answer, history, effects, trivial, fun lt => ?_⟩
  have recorded := List.getElem?_eq_getElem (Nat.lt_of_lt_of_le lt inside)
  have refused := refused _ ((List.getElem?_take_of_lt lt).trans recorded)
  rw [List.getElem?_append_right (by omega), length, Nat.sub_self, recorded]
  rcases rest : carryOn _ _ _ point with ⟨_ | ⟨step, later⟩, result⟩
  · simp
  · obtain ⟨_, moved, _⟩ := next_of_carryOn rest
    have := accept_of_next moved
    grind

end Shepherd
