import Shepherd.Lemmas.Reach
import Shepherd.Lemmas.Step

/-! Merging trees path by path, and where histories meet. -/

namespace Shepherd

variable {lines : LineMerge} {base ours theirs one other merged : Tree} {trace : Trace}

theorem Map.find_build {α} {keys : List Nat} {value : Nat → Option α} {key : Nat} :
    (Map.build keys value).find key = if key ∈ keys then value key else none := by
  induction keys with
  | nil => rfl
  | cons first rest ih => cases h : value first <;> grind [build, find, List.lookup]

theorem find_outside {trees : List Tree} {path} (outside : path ∉ pathsOf trees) :
    ∀ tree ∈ trees, tree.find path = none := by
  simp only [pathsOf, List.mem_eraseDups, List.mem_flatMap, Map.keys, Map.find, List.lookup_eq_none_iff] at *
  grind

/-- A merge succeeds exactly when every path does, and then it holds each path's result. -/
theorem mergeTrees_cases (lines : LineMerge) (base ours theirs : Tree) :
    match (mergeTrees lines base ours theirs).toOption with
    | some merged =>
      ∀ path, mergeFile lines (base.find path) (ours.find path) (theirs.find path) = some (merged.find path)
    | none => ∃ path, mergeFile lines (base.find path) (ours.find path) (theirs.find path) = none := by
  simp only [mergeTrees]
  cases conflicts : List.filter _ (pathsOf [base, ours, theirs]) with
  | nil =>
    intro path
    rw [Map.find_build]
    split
    · next mem =>
      have clean := List.filter_eq_nil_iff.mp conflicts path mem
      generalize mergeFile .. = result at clean
      cases result <;> simp_all
    · next outside => simp [find_outside outside, mergeFile]
  | cons path _ =>
    have mem := List.mem_filter.mp (conflicts ▸ List.mem_cons_self (a := path))
    exact ⟨path, Option.isNone_iff_eq_none.mp mem.2⟩

theorem mergeTrees_paths (h : (mergeTrees lines base ours theirs).toOption = some merged) (path : Path) :
    mergeFile lines (base.find path) (ours.find path) (theirs.find path) = some (merged.find path) := by
  have := mergeTrees_cases lines base ours theirs
  rw [h] at this
  exact this path

theorem mergeTrees_of_paths (result : Path → Option Text)
    (each : ∀ path, mergeFile lines (base.find path) (ours.find path) (theirs.find path) = some (result path)) :
    ∃ merged, (mergeTrees lines base ours theirs).toOption = some merged ∧ ∀ path, merged.find path = result path := by
  have := mergeTrees_cases lines base ours theirs
  split at this
  · next merged h => exact ⟨merged, h, fun path => Option.some.inj ((this path).symm.trans (each path))⟩
  · simp [each] at this

theorem mergeFile_untouched {base ours} : mergeFile lines base ours base = some ours := by simp [mergeFile]

def mergeTwo (lines : LineMerge) (base ours one other : Tree) : Option Tree :=
  (mergeTrees lines base ours one).toOption.bind fun middle => (mergeTrees lines base middle other).toOption

theorem mergeTwo_commutes (disjoint : DisjointChanges base one other)
    (h : mergeTwo lines base ours one other = some merged) :
    ∃ swapped, mergeTwo lines base ours other one = some swapped ∧ SameFiles swapped merged := by
  obtain ⟨middle, first, second⟩ := Option.bind_eq_some_iff.mp h
  have first := mergeTrees_paths first
  have second := mergeTrees_paths second
  obtain ⟨middle', first', holds⟩ := mergeTrees_of_paths (lines := lines) (base := base) (ours := ours)
    (theirs := other) (fun path => if other.find path = base.find path then ours.find path else merged.find path)
    fun path => by have := first path; have := second path; have := disjoint path; grind [mergeFile_untouched]
  simp only [mergeTwo, first', Option.bind_some]
  exact mergeTrees_of_paths _ fun path => by
    have := first path; have := second path; have := disjoint path; have := holds path
    grind [mergeFile_untouched]

theorem meetingPoints_of_includes {head source} (behind : trace.Includes source head) :
    meetingPoints trace [head] [source] = [head] := by
  have self : trace.Includes head head := .self (by have := behind.bounds; omega)
  have members (id) : id ∈ meetingPoints trace [head] [source] ↔ id = head := by
    have bounds (one other) (h : trace.Includes one other) := h.bounds.1
    simp only [meetingPoints, List.mem_filter, List.all_eq_true, Trace.mem_reach_one, decide_eq_true_eq,
      Bool.or_eq_true]
    grind
  have descends : (meetingPoints trace [head] [source]).Pairwise (· > ·) :=
    (Trace.reach_descends.filter _).filter _
  generalize meetingPoints trace [head] [source] = points at members descends
  rcases points with _ | ⟨first, _ | ⟨second, _⟩⟩
  · simpa using members head
  · simpa using members first
  · have := members first; have := members second; simp_all

/-- Merging one branch does not move the meeting points with another that has nothing new in common with it. -/
theorem meetingPoints_after_merge {commit : Commit} {head one other} (parents : commit.parents = [head, one])
    (known : other < trace.length)
    (apart : ∀ id, trace.Includes one id → trace.Includes other id → trace.Includes head id) :
    meetingPoints (commit :: trace) [trace.length] [other] = meetingPoints trace [head] [other] := by
  have older {id} (lt : id < trace.length) : Trace.reach (commit :: trace) [id] = trace.reach [id] := by
    simp [Trace.reach, Nat.ne_of_gt lt]
  have below {id} (mem : id ∈ trace.reach [other]) : id < trace.length := by
    have := (Trace.mem_reach_one.mp mem).bounds
    omega
  have common : (trace.reach [other]).filter (· ∈ Trace.reach (commit :: trace) [trace.length]) =
      (trace.reach [other]).filter (· ∈ trace.reach [head]) :=
    List.filter_congr fun id mem => by
      have := below mem
      simp only [Trace.mem_reach_one, Trace.includes_newest, parents, decide_eq_decide] at mem ⊢
      grind
  simp only [meetingPoints, older known, common]
  refine List.filter_congr fun id _ => Bool.eq_iff_iff.mpr ?_
  simp only [List.all_eq_true]
  exact forall_congr' fun each => forall_congr' fun mem => by rw [older (below (List.mem_filter.mp mem).1)]

namespace Store

variable {env : Env} {store : Store} {scope : Scope} {number : Nat} {source point : CommitId}

/-- The store after a merge that gave these files. -/
def withMerge (store : Store) (number : Nat) (scope : Scope) (source : CommitId) (files : Tree) : Store :=
  { store with
    trace := ⟨⟨.merge source, { store.trace.state scope.head with files }, none⟩, scope.head, none⟩ :: store.trace
    scopes := store.scopes.set number { scope with head := store.trace.length } }

theorem mergeAll_nil (found : store.scopes[number]? = some scope) :
    store.mergeAll env number [] = some (store.trace.state scope.head).files := by
  simp [mergeAll, stateOf, view, found]

theorem found_withMerge {files} (found : store.scopes[number]? = some scope) :
    (store.withMerge number scope source files).scopes[number]? = some { scope with head := store.trace.length } := by
  simp [withMerge, lt_of_found found]

theorem files_withMerge {files} :
    ((store.withMerge number scope source files).trace.state store.trace.length).files = files := by
  simp [withMerge, Trace.state, Trace.commit?]

theorem mergeAll_cons {later} (found : store.scopes[number]? = some scope) (live : scope.live = true)
    (known : source < store.trace.length) (new : ¬ store.trace.Includes scope.head source)
    (meets : meetingPoints store.trace [scope.head] [source] = [point]) :
    store.mergeAll env number (source :: later) =
      (mergeTrees env.lines (store.trace.state point).files (store.trace.state scope.head).files
        (store.trace.state source).files).toOption.bind fun files =>
          (store.withMerge number scope source files).mergeAll env number later := by
  simp only [mergeAll, step_of_found found, plan, merge, meets, List.reverse_singleton, baseTree,
    Trace.mem_reach_one, new, live, known, decide_true, Bool.and_self, if_true, if_false]
  cases mergeTrees .. <;> simp [Except.toOption, withMerge, apply, Trace.extend]

theorem mergeAll_two {one other} (found : store.scopes[number]? = some scope) (live : scope.live = true)
    (siblings : store.trace.Siblings scope.head point one other) :
    store.mergeAll env number [one, other] =
      mergeTwo env.lines (store.trace.state point).files (store.trace.state scope.head).files
        (store.trace.state one).files (store.trace.state other).files := by
  obtain ⟨each, apart⟩ := siblings
  obtain ⟨known, new, meets⟩ := each one (by simp)
  obtain ⟨known', new', meets'⟩ := each other (by simp)
  rw [mergeAll_cons found live known new meets, mergeTwo]
  refine Option.bind_congr fun files _ => ?_
  have grown : store.trace <:+ (store.withMerge number scope one files).trace := List.suffix_cons _ _
  have pointKnown : point < store.trace.length := by
    have mem : point ∈ meetingPoints store.trace [scope.head] [one] := by simp [meets]
    have := (Trace.mem_reach_one.mp (List.mem_filter.mp (List.mem_filter.mp mem).1).1).bounds
    omega
  have stillNew : ¬ (store.withMerge number scope one files).trace.Includes store.trace.length other := by
    have := fun h => apart other h (.self known')
    simp only [withMerge, Trace.includes_newest, Commit.parents]
    grind
  rw [mergeAll_cons (found_withMerge found) live (Nat.lt_succ_of_lt known') stillNew
    ((meetingPoints_after_merge rfl known' apart).trans meets')]
  simp only [mergeAll_nil (found_withMerge (found_withMerge found)), files_withMerge,
    Trace.state_of_suffix grown known', Trace.state_of_suffix grown pointKnown, Option.bind_fun_some]

end Store

end Shepherd
