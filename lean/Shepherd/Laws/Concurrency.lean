import Shepherd.Lemmas.Concurrency

/-! Law 11: resuming a concurrent task. -/

namespace Shepherd

open Concurrent

/--
Law 11. Take any record of any body, and resume it under any schedule. The body does not diverge, and no effect is
performed twice, or again if the record has its outcome. If the record has a result, the body reaches that result,
provided only that the schedule lets it work for long enough.
-/
theorem replay_ignores_timing {State : Type} {body : Body State} {record : List Concurrent.Entry}
    (recorded : body.Recorded record) :
    ∃ enough, ∀ schedule,
      let resumed := body.run record schedule
      resumed.diverged = false ∧ record <+: resumed.log ∧ (finishedIn record ++ resumed.performed).Nodup ∧
      ∀ result, resultOf (actsOf record) = some result → enough ≤ schedule.count .work →
        resultOf resumed.progress.acts = some result := by
  obtain ⟨enough, far, reached, acts⟩ := recorded.resumable.1 record (List.prefix_refl _)
  refine ⟨enough, fun schedule => ?_⟩
  obtain ⟨steps, run, progressed⟩ := (onCourse_start recorded.resumable).after reached schedule
  refine ⟨run.agrees, run.keeps, run.performs ▸ run.resumable.2, fun result ended long => ?_⟩
  have further := acts_course (by omega) (course_of_prefix (run.keeps.filterMap _) reached) run.reached
  exact (acts.trans further).findSome?_eq_some ended

end Shepherd
