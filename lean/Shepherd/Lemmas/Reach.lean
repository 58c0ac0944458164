import Shepherd.Lemmas.Trace

/-! The sweep that computes ancestry agrees with the relation that defines it. -/

namespace Shepherd.Trace

variable {trace : Trace} {commit : Commit} {heads : List CommitId} {head id : CommitId}

theorem lt_of_commit? (h : trace.commit? id = some commit) : id < trace.length := by
  induction trace <;> grind [commit?]

theorem Includes.bounds (h : trace.Includes head id) : id ≤ head ∧ head < trace.length := by
  induction h with
  | self known => exact ⟨Nat.le_refl _, known⟩
  | parent found _ _ _ _ => exact ⟨by omega, lt_of_commit? found⟩

theorem includes_older (known : head ≠ trace.length) :
    Includes (commit :: trace) head id ↔ trace.Includes head id := by
  constructor
  · intro h
    induction h with
    | self lt => exact .self (by simp at lt; omega)
    | parent found mem lt _ ih =>
      rw [commit?, if_neg known] at found
      exact .parent found mem lt (ih (by have := lt_of_commit? found; omega))
  · clear known
    intro h
    induction h with
    | self lt => exact .self (by simp; omega)
    | parent found mem lt _ ih =>
      exact .parent (by rw [commit?, if_neg (Nat.ne_of_lt (lt_of_commit? found)), found]) mem lt ih

theorem includes_newest : Includes (commit :: trace) trace.length id ↔
    id = trace.length ∨ ∃ parent ∈ commit.parents, trace.Includes parent id := by
  constructor
  · intro h
    cases h with
    | self => exact .inl rfl
    | parent found mem lt rest =>
      rw [commit?, if_pos rfl] at found
      cases found
      exact .inr ⟨_, mem, (includes_older (Nat.ne_of_lt lt)).mp rest⟩
  · rintro (rfl | ⟨parent, mem, h⟩)
    · exact .self (by simp)
    · exact .parent (by simp [commit?]) mem h.bounds.2 ((includes_older (Nat.ne_of_lt h.bounds.2)).mpr h)

theorem mem_reach : id ∈ trace.reach heads ↔ ∃ head ∈ heads, trace.Includes head id := by
  induction trace generalizing heads with
  | nil => simpa [reach] using fun _ _ h => by simpa using h.bounds.2
  | cons commit older ih =>
    have split (head) : Includes (commit :: older) head id ↔ Includes older head id ∨
        head = older.length ∧ (id = older.length ∨ ∃ parent ∈ commit.parents, Includes older parent id) := by
      by_cases h : head = older.length
      · have : ¬ Includes older older.length id := fun h => Nat.lt_irrefl _ h.bounds.2
        simp [h, includes_newest, this]
      · simp [h, includes_older h]
    simp only [reach, split]
    split <;> simp only [List.mem_cons, ih] <;> grind

@[simp] theorem mem_reach_one : id ∈ trace.reach [head] ↔ trace.Includes head id := by simp [mem_reach]

theorem reach_descends : (trace.reach heads).Pairwise (· > ·) := by
  induction trace generalizing heads with
  | nil => simp [reach]
  | cons commit older ih =>
    unfold reach
    split
    · refine List.pairwise_cons.mpr ⟨fun id mem => ?_, ih⟩
      obtain ⟨_, _, h⟩ := mem_reach.mp mem
      have := h.bounds
      omega
    · exact ih

end Shepherd.Trace
