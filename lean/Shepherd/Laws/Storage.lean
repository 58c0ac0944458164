import Shepherd.Lemmas.Storage

/-! Laws 14 and 15: crashes, and collecting garbage. -/

namespace Shepherd

open Storage

/--
Law 14. A call to commit returns only after its transaction. Whatever then happens, with any processes crashing
between any two writes, the store is valid. Unless the branch is discarded, its history has that commit, whole.
-/
theorem crash_keeps_acknowledged_commits {earlier later : List Storage.Op} {returned : System}
    {writer branch : Nat} {objects : List Key} {other : Option Nat}
    (committed : (System.after {} earlier).step (.write writer (.commit branch objects other)) = some returned)
    (kept : ∀ writer, .write writer (.discard branch) ∉ later) :
    (returned.after later).Valid ∧
    ∃ commit head, returned.head branch = some commit ∧ commit.objects = objects ∧
      (returned.after later).head branch = some head ∧ commit ∈ head.history ∧ (returned.after later).Holds commit := by
  have sound : (returned.after later).Sound := sound_after (sound_step (sound_after sound_start) committed)
  obtain ⟨_, _, written⟩ := Option.bind_eq_some_iff.mp committed
  obtain ⟨commit, made, same⟩ := Option.map_eq_some_iff.mp written
  have isHead : returned.head branch = some commit := by
    obtain ⟨_, found, _⟩ := newCommit_extends made
    have := Option.join_eq_some_iff.mp found
    grind [System.head]
  obtain ⟨head, found, mem⟩ := leads_after ⟨commit, isHead, Commit.mem_history⟩ kept
  exact ⟨sound.valid, commit, head, isHead, newCommit_objects made, found, mem,
    sound.whole (sound.closed _ (sound.heads _ (mem_of_head found)) _ mem)⟩

/--
Law 15. Take any step of `gc`, at any moment, beside any writers. Every commit that a branch, an undo or a living writer
needs is still whole, and so are the objects that an undo would write back and those that a writer is about to use.
-/
theorem gc_keeps_reachable {earlier : List Storage.Op} {collected : System} {collector : Nat} {write : Write}
    (isGc : write.isGc) (stepped : (System.after {} earlier).step (.write collector write) = some collected) :
    let before := System.after {} earlier
    (∀ root ∈ before.roots, collected.Holds root) ∧
    (∀ apply ∈ before.applies, ∀ key ∈ apply.objects, collected.Has key) ∧
    ∀ writer ∈ before.writers, ∀ key ∈ writer.holds, collected.Has key := by
  have old : (System.after {} earlier).Sound := sound_after sound_start
  have sound := sound_step old stepped
  obtain ⟨_, _, written⟩ := Option.bind_eq_some_iff.mp stepped
  obtain ⟨roots, applies, writers⟩ := gc_leaves old isGc written
  exact ⟨fun root mem => sound.whole (roots root mem), applies ▸ sound.valid.2, fun writer alive key held =>
    let ⟨_, stored, _⟩ := sound.holds writer (writers ▸ alive) key held
    by simp [System.Has, stored]⟩

end Shepherd
