import Shepherd.Spec.Concurrency

/-! Whatever the schedule, a run stays on the one course that its outcomes allow. -/

namespace Shepherd.Concurrent

variable {State : Type} {body : Body State} {outcomes more : List (Nat × Nat)} {now next : Progress State}

@[simp] theorem actsOf_append {one other} : actsOf (one ++ other) = actsOf one ++ actsOf other := by simp [actsOf]

@[simp] theorem outcomesOf_append {one other} : outcomesOf (one ++ other) = outcomesOf one ++ outcomesOf other := by
  simp [outcomesOf]

@[simp] theorem actsOf_did {acts : List Act} : actsOf (acts.map .did) = acts := by
  simp [actsOf, Function.comp_def]

@[simp] theorem outcomesOf_did {acts : List Act} : outcomesOf (acts.map .did) = [] := by simp [outcomesOf]

/-- Where the body is after so many steps, if these outcomes take it that far. -/
def Body.course (body : Body State) (outcomes : List (Nat × Nat)) : Nat → Option (Progress State)
  | 0 => some { state := body.start }
  | steps + 1 => (body.course outcomes steps).bind (body.advance outcomes)

theorem advance_of_prefix (grown : outcomes <+: more) (h : body.advance outcomes now = some next) :
    body.advance more now = some next := by
  obtain ⟨rest, rfl⟩ := grown
  unfold Body.advance at h ⊢
  split <;> simp_all
  grind

theorem acts_advance (h : body.advance outcomes now = some next) : now.acts <+: next.acts := by
  unfold Body.advance at h
  split at h <;> simp at h
  · simp [← h]
  · obtain ⟨_, _, _, rfl⟩ := h
    simp

theorem course_of_prefix {steps} (grown : outcomes <+: more) (h : body.course outcomes steps = some now) :
    body.course more steps = some now := by
  induction steps generalizing now with
  | zero => exact h
  | succ steps ih =>
    obtain ⟨before, reached, last⟩ := Option.bind_eq_some_iff.mp h
    simp [Body.course, ih reached, advance_of_prefix grown last]

theorem course_before {early late} (le : early ≤ late) (h : body.course outcomes late = some next) :
    ∃ now, body.course outcomes early = some now ∧ now.acts <+: next.acts := by
  induction le generalizing next with
  | refl => exact ⟨next, h, List.prefix_refl _⟩
  | step _ ih =>
    obtain ⟨before, reached, last⟩ := Option.bind_eq_some_iff.mp h
    obtain ⟨now, found, grown⟩ := ih reached
    exact ⟨now, found, grown.trans (acts_advance last)⟩

theorem acts_course {early late} (le : early ≤ late) (one : body.course outcomes early = some now)
    (other : body.course outcomes late = some next) : now.acts <+: next.acts := by
  obtain ⟨_, found, grown⟩ := course_before le other
  grind

/-- The log's outcomes lead the body to the log's acts. -/
def Body.Explains (body : Body State) (log : List Entry) : Prop :=
  ∃ steps now, body.course (outcomesOf log) steps = some now ∧ actsOf log <+: now.acts

/-- The log can be resumed from any entry. -/
def Body.Resumable (body : Body State) (log : List Entry) : Prop :=
  (∀ record, record <+: log → body.Explains record) ∧ (finishedIn log).Nodup

theorem resumable_nil : body.Resumable [] :=
  ⟨fun _ h => ⟨0, _, rfl, by simp_all [actsOf]⟩, by simp [finishedIn, outcomesOf]⟩

theorem Body.Resumable.of_prefix {log record} (h : body.Resumable log) (shorter : record <+: log) :
    body.Resumable record :=
  ⟨fun _ other => h.1 _ (other.trans shorter), h.2.sublist ((shorter.sublist.filterMap _).map _)⟩

/-- The run began on `record`, and its body has taken so many steps. -/
structure OnCourse (body : Body State) (record : List Entry) (steps : Nat) (run : Run State) : Prop where
  reached : body.course (outcomesOf run.log) steps = some run.progress
  resumable : body.Resumable run.log
  agrees : run.diverged = false
  keeps : record <+: run.log
  performs : finishedIn run.log = finishedIn record ++ run.performed

variable {record : List Entry} {steps : Nat} {run : Run State}

theorem OnCourse.arrive (h : OnCourse body record steps run) (id value) :
    OnCourse body record steps (body.step run (.arrive id value)) := by
  simp only [Body.step]
  split
  case isFalse => exact h
  case isTrue pending =>
    have finished : finishedIn (run.log ++ [.outcome id value]) = finishedIn run.log ++ [id] := by
      simp [finishedIn, outcomesOf]
    refine ⟨course_of_prefix (by simp) h.reached, ⟨fun part shorter => ?_, ?_⟩, h.agrees,
      h.keeps.trans (by simp), by simp [finished, h.performs]⟩
    · rcases List.prefix_concat_iff.mp shorter with rfl | shorter
      · obtain ⟨count, now, reached, acts⟩ := h.resumable.1 _ (List.prefix_refl _)
        exact ⟨count, now, course_of_prefix (by simp) reached, by simpa [actsOf] using acts⟩
      · exact h.resumable.1 _ shorter
    · have := h.resumable.2
      simp only [isPending, Bool.and_eq_true, decide_eq_true_eq] at pending
      grind

theorem OnCourse.work (h : OnCourse body record steps run)
    (advanced : body.advance (outcomesOf run.log) run.progress = some next) :
    OnCourse body record (steps + 1) (body.step run .work) := by
  have reached : body.course (outcomesOf run.log) (steps + 1) = some next := by
    simp [Body.course, h.reached, advanced]
  have comparable : next.acts <+: actsOf run.log ∨ actsOf run.log <+: next.acts := by
    obtain ⟨count, now, other, acts⟩ := h.resumable.1 _ (List.prefix_refl _)
    rcases Nat.le_total (steps + 1) count with le | le
    · exact List.prefix_or_prefix_of_prefix (acts_course le reached other) acts
    · exact .inr (acts.trans (acts_course le other reached))
  simp only [Body.step, advanced, comparable, if_true]
  generalize fresh : next.acts.drop (actsOf run.log).length = new
  have finished : finishedIn (run.log ++ new.map .did) = finishedIn run.log := by simp [finishedIn]
  refine ⟨by simpa using reached, ⟨fun part shorter => ?_, finished ▸ h.resumable.2⟩, h.agrees,
    h.keeps.trans (by simp), finished ▸ h.performs⟩
  rcases comparable with old | ⟨rest, longer⟩
  · have : new = [] := fresh ▸ List.drop_eq_nil_of_le old.length_le
    exact h.resumable.1 _ (by simpa [this] using shorter)
  · obtain rfl : rest = new := by simpa [← longer] using fresh
    rcases List.prefix_or_prefix_of_prefix shorter (List.prefix_append run.log _) with old | ⟨added, rfl⟩
    · exact h.resumable.1 _ old
    · obtain ⟨acts, fewer, rfl⟩ := List.prefix_map_iff.mp ((List.prefix_append_right_inj _).mp shorter)
      exact ⟨steps + 1, next, by simpa using reached, by simpa [← longer] using fewer⟩

/-- Each `work` of a schedule takes the body a step further along the record, as long as that lasts. -/
theorem OnCourse.after {goal far} (h : OnCourse body record steps run)
    (recorded : body.course (outcomesOf record) goal = some far) (schedule : List Move) :
    ∃ later, OnCourse body record later (schedule.foldl body.step run) ∧
      min goal (steps + schedule.count .work) ≤ later := by
  induction schedule generalizing steps run with
  | nil => exact ⟨steps, h, by simp; omega⟩
  | cons move rest ih =>
    cases move with
    | arrive id value => simpa using ih (h.arrive id value)
    | work =>
      cases advanced : body.advance (outcomesOf run.log) run.progress with
      | some next => exact (ih (h.work advanced)).imp fun _ found => ⟨found.1, by have := found.2; simp; omega⟩
      | none =>
        have beyond : goal ≤ steps := Nat.le_of_not_lt fun lt => by
          obtain ⟨_, further, _⟩ := course_before lt (course_of_prefix (h.keeps.filterMap _) recorded)
          have := h.reached
          simp_all [Body.course, outcomesOf]
        obtain ⟨later, found, far⟩ := ih h
        exact ⟨later, by simpa [Body.step, advanced] using found, by omega⟩

theorem onCourse_start (h : body.Resumable record) :
    OnCourse body record 0 { progress := { state := body.start }, log := record } :=
  ⟨rfl, h, rfl, List.prefix_refl _, by simp⟩

theorem resumable_run (h : body.Resumable record) (schedule) : body.Resumable (body.run record schedule).log :=
  let ⟨_, found, _⟩ := (onCourse_start h).after (goal := 0) rfl schedule
  found.resumable

theorem Body.Recorded.resumable (h : body.Recorded record) : body.Resumable record := by
  induction h with
  | empty => exact resumable_nil
  | cut schedule count _ ih => exact (resumable_run ih schedule).of_prefix (List.take_prefix _ _)

end Shepherd.Concurrent
