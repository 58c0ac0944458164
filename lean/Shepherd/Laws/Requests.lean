import Shepherd.Lemmas.Records

/-! Law 10: the requests of the agent loop. -/

namespace Shepherd

/-- Whatever outcomes come, each request of the task extends the one before, and the first extends `talk`. -/
private inductive AppendOnly : List Message → Program → Prop where
  | done {talk result} : AppendOnly talk (.done result)
  | perform {talk intent next} :
    talk <+: (Event.intent intent).request?.getD talk →
    (∀ outcome, AppendOnly ((Event.intent intent).request?.getD talk) (next outcome)) →
    AppendOnly talk (.perform intent next)

private theorem agent_appends {turns sent talk} (h : sent <+: talk) : AppendOnly sent (agent turns talk) := by
  induction turns generalizing sent talk with
  | zero => exact .done
  | succ turns ih =>
    refine .perform h fun reply => ?_
    split
    · exact .perform (List.prefix_refl _) fun _ => ih (List.prefix_append _ _)
    · exact .done

private def Point.Appends (talk : List Message) : Point → Prop
  | .ready task => AppendOnly talk task
  | .waiting _ _ next => ∀ outcome, AppendOnly talk (next outcome)
  | .ended _ => True

private theorem accept_appends {point next : Point} {talk event} (h : point.Appends talk)
    (accepted : point.accept event = some next) :
    talk <+: event.request?.getD talk ∧ next.Appends (event.request?.getD talk) := by
  unfold Point.accept at accepted
  (repeat' split at accepted) <;> cases accepted
  · exact ⟨List.prefix_refl _, trivial⟩
  · subst_vars
    cases h with
    | perform first later => exact ⟨first, later⟩
  · exact ⟨List.prefix_refl _, h⟩
  · exact ⟨List.prefix_refl _, h _⟩

private theorem requests_chain {point last : Point} {talk steps} (h : point.Appends talk)
    (accepted : point.acceptAll steps = some last) : (talk :: requestsOf steps).Pairwise (· <+: ·) := by
  induction steps generalizing point talk with
  | nil => simp [requestsOf]
  | cons step later ih =>
    obtain ⟨middle, first, rest⟩ := Option.bind_eq_some_iff.mp accepted
    obtain ⟨longer, h⟩ := accept_appends h first
    have chain := ih h rest
    cases asked : step.event.request? with
    | none => simpa [requestsOf, asked] using chain
    | some request =>
      have requests : requestsOf (step :: later) = request :: requestsOf later := by simp [requestsOf, asked]
      rw [asked, Option.getD_some] at longer chain
      rw [requests]
      refine List.pairwise_cons.mpr ⟨List.forall_mem_cons.mpr ⟨longer, fun _ mem => ?_⟩, chain⟩
      exact longer.trans (List.rel_of_pairwise_cons chain mem)

/--
Law 10. Fork an agent at any commit and resume it, with any handlers and any model. Each request
that the fork adds begins with every request that its parent had made by then, and with its own earlier ones.
-/
theorem fork_extends_its_parents_requests (run : TaskRun) {env : Env} {ops : List Op} {number count turns : Nat}
    {talk handlers} (isAgent : run.task = agent turns talk) (inside : run.Resumable count)
    (found : (run.andThen ops).scopes[number]? = some { head := run.commit count, handlers }) :
    ∃ added, ((run.andThen ops).step env ⟨number, .resume none⟩).2.history number =
        some (run.opening ++ (run.whole.steps.take count ++ added)) ∧
      (requestsOf (run.whole.steps.take count) ++ requestsOf added).Pairwise (· <+: ·) := by
  obtain ⟨point, accepted, _⟩ := cut_run (run.cut count)
  refine ⟨_, (run.resume_at_commit (env := env) inside found accepted).2.1, ?_⟩
  have appends : (Point.ready run.task).Appends talk := isAgent ▸ agent_appends (List.prefix_refl _)
  simp only [requestsOf, ← List.filterMap_append, ← List.map_append]
  exact (requests_chain appends (by rw [acceptAll_append, accepted]; exact acceptAll_carryOn)).of_cons

end Shepherd
