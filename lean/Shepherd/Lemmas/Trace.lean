import Shepherd.Spec.Vocabulary

/-! How reading a trace relates to extending it. -/

namespace Shepherd

/-- The log entries that recording these steps makes, when the next id is `first`. -/
def entriesOf (first parent : CommitId) (author : Option Author) : List Step → List Entry
  | [] => []
  | step :: later => ⟨⟨step, parent, author⟩, first⟩ :: entriesOf (first + 1) first author later

@[simp] theorem steps_entriesOf {first parent author steps} :
    (entriesOf first parent author steps).map (·.toStep) = steps := by
  induction steps generalizing first parent <;> simp_all [entriesOf]

@[simp] theorem length_entriesOf {first parent author steps} :
    (entriesOf first parent author steps).length = steps.length := by
  induction steps generalizing first parent <;> simp_all [entriesOf]

theorem mem_entriesOf {first parent author steps entry} (h : entry ∈ entriesOf first parent author steps) :
    entry.author = author ∧ entry.toStep ∈ steps := by
  induction steps generalizing first parent <;> grind [entriesOf]

theorem getElem?_entriesOf {parent author steps} (n : Nat) :
    (entriesOf (parent + 1) parent author steps)[n]? =
      steps[n]?.map fun step => ⟨⟨step, parent + n, author⟩, parent + n + 1⟩ := by
  induction steps generalizing parent n with
  | nil => simp [entriesOf]
  | cons step later ih => cases n <;> simp [entriesOf, ih, Nat.add_assoc, Nat.add_comm 1]

@[simp] theorem effectsOf_nil : effectsOf [] = [] := rfl

@[simp] theorem effectsOf_cons {step later} :
    effectsOf (step :: later) = step.performed.toList ++ effectsOf later := by
  cases h : step.performed <;> simp [effectsOf, h]

@[simp] theorem effectsOf_append {one other} : effectsOf (one ++ other) = effectsOf one ++ effectsOf other := by
  simp [effectsOf]

@[simp] theorem stateAfter_append {state one other} :
    stateAfter state (one ++ other) = stateAfter (stateAfter state one) other := by
  induction one generalizing state <;> simp_all [stateAfter]

namespace Trace

variable {trace later : Trace} {head id : CommitId} {author : Option Author} {steps : List Step}

theorem commit?_of_suffix (grown : trace <:+ later) (known : id < trace.length) :
    later.commit? id = trace.commit? id := by
  obtain ⟨new, rfl⟩ := grown
  induction new <;> grind [commit?]

theorem state_of_suffix (grown : trace <:+ later) (known : id < trace.length) :
    later.state id = trace.state id := by
  simp [state, commit?_of_suffix grown known]

theorem log_of_suffix (grown : trace <:+ later) (known : id < trace.length) : later.log id = trace.log id := by
  obtain ⟨new, rfl⟩ := grown
  induction new <;> grind [log]

theorem mem_log {entry} (h : entry ∈ trace.log head) : entry.toCommit ∈ trace ∧ entry.id < trace.length := by
  induction trace generalizing head <;> grind [log]

theorem suffix_extend : trace <:+ (trace.extend head author steps).1 := by
  induction steps generalizing trace head with
  | nil => exact List.suffix_refl _
  | cons step later ih => exact (List.suffix_cons _ _).trans ih

@[simp] theorem length_extend : (trace.extend head author steps).1.length = trace.length + steps.length := by
  induction steps generalizing trace head <;> grind [extend]

theorem head_extend_cons {step} : (trace.extend head author (step :: steps)).2 = trace.length + steps.length := by
  induction steps generalizing trace head step with
  | nil => rfl
  | cons next later ih => rw [extend, ih]; simp; omega

theorem head_extend_lt (known : head < trace.length) :
    (trace.extend head author steps).2 < trace.length + steps.length := by
  cases steps with
  | nil => exact known
  | cons step later => simp [head_extend_cons]

theorem parents_extend (known : head < trace.length) (h : ∀ commit ∈ trace, commit.parent < trace.length) :
    ∀ commit ∈ (trace.extend head author steps).1, commit.parent < (trace.extend head author steps).1.length := by
  induction steps generalizing trace head with
  | nil => exact h
  | cons step later ih => exact ih (by simp) (by grind)

theorem extend_append {more} : trace.extend head author (steps ++ more) =
    (trace.extend head author steps).1.extend (trace.extend head author steps).2 author more := by
  induction steps generalizing trace head <;> simp_all [extend]

@[simp] theorem state_extend : (trace.extend head author steps).1.state (trace.extend head author steps).2 =
    stateAfter (trace.state head) steps := by
  induction steps generalizing trace head with
  | nil => rfl
  | cons step later ih => rw [extend, ih]; simp [state, commit?, stateAfter]

@[simp] theorem log_extend : (trace.extend head author steps).1.log (trace.extend head author steps).2 =
    trace.log head ++ entriesOf trace.length head author steps := by
  induction steps generalizing trace head <;> simp_all [extend, entriesOf, log]

@[simp] theorem effects_extend : (trace.extend head author steps).1.effects = trace.effects ++ effectsOf steps := by
  induction steps generalizing trace head with
  | nil => simp [extend]
  | cons step later ih => rw [extend, ih]; simp [effects]

end Trace

theorem mem_records {log record} (h : record ∈ records log) : ∀ entry ∈ record.start :: record.entries, entry ∈ log := by
  induction log <;> grind [records]

theorem records_of_last_task {earlier own : List Entry} {start : Entry} (started : start.event = .start)
    (mine : ∀ entry ∈ own, entry.event ≠ .start ∧ entry.author.any (·.start == start.id)) :
    ∃ others, records (earlier ++ start :: own) = others ++ [⟨start, own⟩] := by
  induction earlier with
  | nil =>
    have none : records own = [] := by induction own <;> grind [records]
    exact ⟨[], by simpa [records, started, none] using fun entry h => (mine entry h).2⟩
  | cons entry earlier ih =>
    obtain ⟨others, h⟩ := ih
    simp only [List.cons_append, records, h]
    split
    · exact ⟨_ :: others, rfl⟩
    · exact ⟨others, rfl⟩

end Shepherd
