import Shepherd.Lemmas.Directory

/-! Law 13: the user's changes. -/

namespace Shepherd

open Directory

/--
Law 13. After any operations, apply any branch, and look at any path. An apply that conflicts writes nothing. Otherwise
the user's file is still there, perhaps with other changes merged into it, unless the branch changed it after seeing it.
It did so if the file was replaced in its history, or if it had the file and has gone back on an apply that wrote this path.
-/
theorem apply_keeps_user_changes (lines : LineMerge) (files : Tree) (ops : List Directory.Op) {branch : Nat}
    {head : Version} (found : ((Desk.init files).after lines ops).branches[branch]? = some head) (path : Path) :
    let desk := (Desk.init files).after lines ops
    let applied := desk.step lines (.apply branch)
    let reverted := desk.reverted branch head
    (applied.1 ≠ .done → applied.2 = desk) ∧
    ∃ kept, MergedInto lines (desk.directory.file path) kept ∧
      (applied.2.directory.file path = kept ∨ head.Replaced path kept ∨
        path ∈ reverted.flatMap (·.written) ∧
          (head.Saw path kept ∨ ∃ apply ∈ reverted, apply.version.source.file path = kept)) := by
  have accounts := (accounts_after (lines := lines) (files := files) (ops := ops)).branches head (List.mem_of_getElem? found)
  generalize (Desk.init files).after lines ops = desk at found
  simp only [Desk.step, found, Option.map_some, Option.getD_some, Desk.apply]
  split
  · exact ⟨fun _ => rfl, _, .same, .inl rfl⟩
  next base back planned =>
  split
  · exact ⟨fun _ => rfl, _, .same, .inl rfl⟩
  next version joined =>
  split
  · exact ⟨fun _ => rfl, _, .same, .inl rfl⟩
  refine ⟨fun h => absurd rfl h, ?_⟩
  have seen := (seen_of_plan planned path).2
  obtain ⟨result, _, rfl, spec⟩ := join_spec joined
  have spec := spec path
  split at spec
  case isTrue written =>
    obtain ⟨⟨last, now⟩, taken, merged⟩ := Option.bind_eq_some_iff.mp spec.1
    obtain ⟨had, before⟩ := keptOr_takeBack
      (had := fun file => head.Saw path file ∨ ∃ apply ∈ desk.reverted branch head, apply.version.source.file path = file)
      planned taken (.inl seen) fun apply mem => .inr ⟨apply, mem, rfl⟩
    obtain ⟨kept, within, fate⟩ := before.merge had merged
    exact ⟨kept, within, fate.imp id fun had => .inr ⟨written_takeBack planned ▸ written, had⟩⟩
  case isFalse =>
    rcases mergeFile_cases spec.1 with same | ⟨theirs, unchanged⟩ | ⟨_, _, _, _, mine, merged, lines⟩
    · exact ⟨_, .same, .inl same.1⟩
    · exact ⟨_, .same, (accounts path _ (unchanged ▸ seen)).imp theirs.trans .inl⟩
    · exact ⟨_, .merged (mine ▸ .same) lines, .inl merged⟩

end Shepherd
