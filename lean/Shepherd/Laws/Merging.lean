import Shepherd.Lemmas.Merge

/-! Law 8: merging. Nothing is assumed about how the lines of a file are merged. -/

namespace Shepherd

open Store

variable {env : Env} {store : Store} {scope : Scope} {number : Nat} {source point one other : CommitId}

/--
Law 8. If the parent has the files that it had where the child left it, whatever else it has recorded since,
the merge succeeds and gives the child's files.
-/
theorem merge_into_unchanged_files (found : store.scopes[number]? = some scope) (live : scope.live = true)
    (known : source < store.trace.length) (new : ¬ store.trace.Includes scope.head source)
    (meets : meetingPoints store.trace [scope.head] [source] = [point])
    (unchanged : SameFiles (store.trace.state scope.head).files (store.trace.state point).files) :
    ∃ files, store.mergeAll env number [source] = some files ∧ SameFiles files (store.trace.state source).files := by
  simp only [mergeAll_cons found live known new meets, mergeAll_nil (found_withMerge found), files_withMerge,
    Option.bind_fun_some]
  exact mergeTrees_of_paths _ fun path => by
    simp only [unchanged path, mergeFile, or_self, if_true]
    split <;> simp_all

/-- Law 8. If the parent's head is still behind the child's, the merge succeeds and gives the child's files. -/
theorem merge_into_unchanged_parent (found : store.scopes[number]? = some scope) (live : scope.live = true)
    (behind : store.trace.Includes source scope.head) :
    ∃ files, store.mergeAll env number [source] = some files ∧ SameFiles files (store.trace.state source).files := by
  by_cases merged : store.trace.Includes scope.head source
  · obtain rfl := Nat.le_antisymm merged.bounds.1 behind.bounds.1
    refine ⟨_, ?_, fun _ => rfl⟩
    rw [mergeAll, step_of_found found]
    simp [plan, live, behind.bounds.2, merge, merged, apply_nothing found, mergeAll_nil found]
  · exact merge_into_unchanged_files found live behind.bounds.2 merged (meetingPoints_of_includes behind)
      fun _ => rfl

/--
Law 8. Two siblings changed different files, and the parent any files. If merging them succeeds in one order,
it succeeds in the other, with the same files.
-/
theorem disjoint_merges_commute {files : Tree} (found : store.scopes[number]? = some scope)
    (live : scope.live = true) (siblings : store.trace.Siblings scope.head point one other)
    (disjoint : DisjointChanges (store.trace.state point).files (store.trace.state one).files
      (store.trace.state other).files)
    (merged : store.mergeAll env number [one, other] = some files) :
    ∃ swapped, store.mergeAll env number [other, one] = some swapped ∧ SameFiles swapped files := by
  have reversed : store.trace.Siblings scope.head point other one :=
    ⟨fun id mem => siblings.each id (by grind), fun id left right => siblings.apart id right left⟩
  rw [mergeAll_two found live siblings] at merged
  rw [mergeAll_two found live reversed]
  exact mergeTwo_commutes disjoint merged

/-- Law 8. A merge that conflicts leaves the whole store as it was. -/
theorem conflict_changes_nothing {paths : List Path}
    (conflict : (store.step env ⟨number, .merge source⟩).1 = .conflict paths) :
    (store.step env ⟨number, .merge source⟩).2 = store := by
  cases found : store.scopes[number]? with
  | none => simp [step, found]
  | some scope =>
    simp only [step_of_found found, plan, merge] at conflict ⊢
    (repeat' split) <;> simp_all [apply_nothing found]

end Shepherd
