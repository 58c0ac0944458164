import Shepherd.Lemmas.Merge
import Shepherd.Spec.Directory

/-!
A base holds only files that both sides have seen. So a merge drops a file only if one side had replaced it, and every
version can account for each file that it has seen.
-/

namespace Shepherd.Directory

variable {lines : LineMerge} {desk : Desk} {version head ours theirs : Version} {path : Path} {file : File}

namespace Version

theorem saw_own : version.Saw path (version.file path) := by cases version <;> simp [Saw, file, files]

theorem saw_parent (h : version.parent.Saw path file) : version.Saw path file := by
  cases version <;> simp_all [Saw, parent]

theorem saw_source (h : version.source.Saw path file) : version.Saw path file := by
  cases version <;> simp_all [Saw, source, parent]

/-- It has each file that it has seen, unless that was replaced. -/
def Accounts (version : Version) : Prop :=
  ∀ path file, version.Saw path file → version.file path = file ∨ version.Replaced path file

theorem accounts_edit {time inDirectory files} (h : version.Accounts) : (edit time inDirectory version files).Accounts := by
  intro path file saw
  have := h path file
  grind [Saw, Replaced, Version.file, Version.files]

end Version

def SeenBy (heads : List Version) (path : Path) (file : File) : Prop := ∃ head ∈ heads, head.Saw path file

theorem seen_of_history {heads} (mem : version ∈ desk.history heads) (saw : version.Saw path file) :
    SeenBy heads path file := by
  unfold Desk.history at mem
  generalize desk.versions = versions at mem
  induction versions generalizing heads with
  | nil => cases mem
  | cons newest older ih =>
    unfold reach at mem
    split at mem
    case isFalse => exact ih mem
    case isTrue isHead =>
      rcases List.mem_cons.mp mem with rfl | mem
      · exact ⟨_, isHead, saw⟩
      · obtain ⟨other, input, saw⟩ := ih mem
        have := @Version.saw_parent newest path file
        have := @Version.saw_source newest path file
        unfold Desk.inputs at input
        grind [SeenBy]

theorem mergeFile_cases {base one other result : File} (h : mergeFile lines base one other = some result) :
    result = one ∧ (other = base ∨ other = one) ∨ result = other ∧ one = base ∨
    mergeFile noLines base one other = none ∧
      ∃ mine yours merged, one = some mine ∧ result = some merged ∧ lines (base.getD []) mine yours = some merged := by
  unfold mergeFile at h ⊢
  cases one <;> cases other <;> simp only [noLines] at h ⊢ <;> grind [Option.map_eq_some_iff]

theorem of_wholeFiles {base one other merged} {holds : File → Prop}
    (h : (mergeTrees noLines base one other).toOption = some merged)
    (left : holds (one.find path)) (right : holds (other.find path)) : holds (merged.find path) := by
  have := mergeFile_cases (mergeTrees_paths h path)
  grind [noLines]

theorem of_mergeBases {shared bases merged} {holds : File → Prop} (h : mergeBases shared bases = some merged)
    (each : ∀ base ∈ bases, holds (base.file path)) : holds (merged.find path) := by
  fun_induction mergeBases shared bases generalizing merged with
  | case1 => cases h
  | case2 only => cases h; exact each only (by simp)
  | case3 oldest newer _ ih =>
    simp only [bind, Option.bind_eq_some_iff] at h
    obtain ⟨_, _, ours, found, h⟩ := h
    exact of_wholeFiles h (ih found (by grind)) (each oldest (by simp))

theorem of_foldlM {α β : Type} {step : β → α → Option β} {items : List α} {start result : β} (holds : β → Prop)
    (h : items.foldlM step start = some result) (first : holds start)
    (kept : ∀ item ∈ items, ∀ before after, holds before → step before item = some after → holds after) : holds result := by
  induction items generalizing start with
  | nil => cases h; exact first
  | cons item later ih =>
    obtain ⟨next, stepped, h⟩ := Option.bind_eq_some_iff.mp h
    exact ih h (kept item (by simp) _ _ first stepped) fun each mem => kept each (by simp [mem])

theorem seen_of_shared {depth left right base} (h : desk.shared depth left right = some base) (path : Path) :
    SeenBy left path (base.find path) ∧ SeenBy right path (base.find path) := by
  cases depth with
  | zero => cases h
  | succ depth =>
    simp only [Desk.shared, bind, Option.bind_eq_some_iff] at h
    obtain ⟨merged, bases, h⟩ := h
    let holds file := SeenBy left path file ∧ SeenBy right path file
    have common {version file} (mem : version ∈ (desk.history left).filter (· ∈ desk.history right))
        (saw : Version.Saw path file version) : holds file :=
      ⟨seen_of_history (List.mem_filter.mp mem).1 saw, seen_of_history (by simpa using (List.mem_filter.mp mem).2) saw⟩
    refine of_foldlM (fun files : Tree => holds (files.find path)) h ?_ ?_
    · exact of_mergeBases bases fun _ mem => common (List.mem_filter.mp (List.mem_reverse.mp mem)).1 Version.saw_own
    · intro apply mem before after seen merged
      have isCommon := (Bool.and_eq_true _ _ ▸ (List.mem_filter.mp mem).2).1
      exact of_wholeFiles merged seen (common (of_decide_eq_true isCommon) (Version.saw_parent Version.saw_own))

theorem seen_of_base {base} (h : desk.base ours theirs = some base) (path : Path) :
    ours.Saw path (base.find path) ∧ theirs.Saw path (base.find path) := by
  simpa [SeenBy] using seen_of_shared h path

section Join

variable {time : Nat} {inDirectory : Bool} {base : Tree} {special : List Path} {settle : Path → Option File}

theorem join_spec (h : join lines time ours theirs inDirectory base special settle = .ok version) :
    ∃ files rewritten, version = .join time inDirectory ours theirs files rewritten ∧ ∀ path,
      if path ∈ special then settle path = some (files.find path) ∧ path ∈ rewritten
      else mergeFile lines (base.find path) (ours.file path) (theirs.file path) = some (files.find path) ∧
        (mergeFile noLines (base.find path) (ours.file path) (theirs.file path) = none → path ∈ rewritten) := by
  simp only [join] at h
  split at h
  case h_2 => cases h
  case h_1 clean =>
    cases h
    refine ⟨_, _, rfl, fun path => ?_⟩
    have settled := List.filter_eq_nil_iff.mp clean path
    simp only [Map.find_build, List.mem_eraseDups, List.mem_append, List.mem_filter] at settled ⊢
    by_cases isSpecial : path ∈ special
    · cases found : settle path <;> simp_all
    · by_cases inside : path ∈ pathsOf [base, ours.files, theirs.files]
      · cases found : mergeFile lines (base.find path) (ours.file path) (theirs.file path) <;> simp_all
      · have := find_outside inside
        simp_all [mergeFile, Version.file]

theorem accounts_join (h : join lines time ours theirs inDirectory base special settle = .ok version)
    (left : ours.Accounts) (right : theirs.Accounts)
    (seen : ∀ path, ours.Saw path (base.find path) ∧ theirs.Saw path (base.find path)) : version.Accounts := by
  obtain ⟨files, rewritten, rfl, spec⟩ := join_spec h
  intro path file saw
  have := left path file
  have := right path file
  have := left _ _ (seen path).1
  have := right _ _ (seen path).2
  have spec := spec path
  have own : (Version.join time inDirectory ours theirs files rewritten).file path = files.find path := rfl
  simp only [Version.Saw, Version.Replaced, own] at saw ⊢
  split at spec
  · grind
  · have := mergeFile_cases spec.1
    grind

end Join

structure Desk.Accounts (desk : Desk) : Prop where
  directory : desk.directory.Accounts
  branches : ∀ version ∈ desk.branches, version.Accounts
  versions : ∀ version ∈ desk.versions, version.Accounts

namespace Desk.Accounts

theorem setDirectory (h : desk.Accounts) (new : version.Accounts) {applies} :
    Desk.Accounts { desk.setDirectory version with applies } :=
  ⟨new, h.branches, List.forall_mem_cons.mpr ⟨new, h.versions⟩⟩

theorem edit (h : desk.Accounts) {files applies} : Desk.Accounts { desk.editDirectory files with applies } :=
  h.setDirectory (Version.accounts_edit h.directory)

theorem moved (h : desk.Accounts) (new : version.Accounts) {branch} :
    ∀ each ∈ desk.branches.set branch version, each.Accounts :=
  fun each mem => (List.mem_or_eq_of_mem_set mem).elim (h.branches each) (· ▸ new)

theorem setBranch (h : desk.Accounts) (new : version.Accounts) {branch} : (desk.setBranch branch version).Accounts :=
  ⟨h.directory, h.moved new, List.forall_mem_cons.mpr ⟨new, h.versions⟩⟩

theorem added (h : desk.Accounts) (new : version.Accounts) : Desk.Accounts { desk with branches := desk.branches ++ [version] } :=
  { h with branches := by have := h.branches; grind }

end Desk.Accounts

theorem seen_of_plan {branch base back} (h : desk.plan branch head = some (base, back)) (path : Path) :
    desk.directory.Saw path (base.find path) ∧ head.Saw path (base.find path) := by
  simp only [Desk.plan, bind, Option.bind_eq_some_iff, Option.some.injEq, Prod.mk.injEq] at h
  obtain ⟨whole, isWhole, apart, isApart, _, _, rfl, _⟩ := h
  have := seen_of_base isWhole path
  have := seen_of_base isApart path
  have := @find_outside [whole, apart] path
  rw [Map.find_build]
  grind

theorem accounts_merge {branch source} (h : desk.Accounts) (left : head.Accounts) (right : Version.Accounts source) :
    (desk.merge lines branch head source).2.Accounts := by
  unfold Desk.merge
  repeat' split
  all_goals first
    | exact h
    | exact h.setBranch (accounts_join ‹_› left right (seen_of_base ‹_›))

theorem accounts_sync {branch} (h : desk.Accounts) (own : head.Accounts) : (desk.sync lines branch head).2.Accounts := by
  simp only [Desk.sync]
  split
  · exact h
  · next planned =>
    repeat' split
    all_goals first
      | exact h
      | exact h.setBranch (accounts_join ‹_› own h.directory fun path => (seen_of_plan planned path).symm)

theorem accounts_apply {branch} (h : desk.Accounts) (own : head.Accounts) : (desk.apply lines branch head).2.Accounts := by
  simp only [Desk.apply]
  split
  · exact h
  · next planned =>
    repeat' split
    all_goals first
      | exact h
      | exact h.setDirectory (accounts_join ‹_› h.directory own (seen_of_plan planned))

theorem accounts_step {op} (h : desk.Accounts) : (desk.step lines op).2.Accounts := by
  have given {list : List Version} {place : Nat} {use : Version → Answer × Desk} (all : ∀ each ∈ list, each.Accounts)
      (used : ∀ each, each.Accounts → (use each).2.Accounts) : ((list[place]?.map use).getD (.refused, desk)).2.Accounts := by
    cases found : list[place]? with
    | none => exact h
    | some each => exact used each (all each (List.mem_of_getElem? found))
  cases op with
  | edit => exact h.edit
  | new => exact Desk.Accounts.added (desk := desk.look) h.edit (Version.accounts_edit h.directory)
  | change => exact given h.branches fun _ own => h.setBranch (Version.accounts_edit own)
  | fork => exact given h.versions fun _ own => h.added own
  | revert => exact given h.versions fun _ own => { h with branches := h.moved own }
  | merge => exact given h.branches fun _ left => given h.branches fun _ right => accounts_merge h left right
  | sync => exact given h.branches fun _ own => accounts_sync h.edit own
  | apply => exact given h.branches fun _ own => accounts_apply h own
  | undo =>
    simp only [Desk.step, Desk.undo]
    repeat' split
    all_goals first | exact h | exact h.edit

theorem accounts_after {files ops} : ((Desk.init files).after lines ops).Accounts := by
  have first : (Version.first files).Accounts := fun _ _ saw => .inl saw
  have start : (Desk.init files).Accounts := ⟨first, by simpa [Desk.init], by simpa [Desk.init]⟩
  generalize Desk.init files = desk at start
  induction ops generalizing desk with
  | nil => exact start
  | cons op later ih => exact ih _ (accounts_step start)

/-- The user's file is within `now`, or it was within a file that `had` holds of. -/
def KeptOr (lines : LineMerge) (had : File → Prop) (mine now : File) : Prop :=
  ∃ kept, MergedInto lines mine kept ∧ (now = kept ∨ had kept)

theorem KeptOr.merge {had mine now base other result} (h : KeptOr lines had mine now) (known : had base)
    (merged : mergeFile lines base now other = some result) : KeptOr lines had mine result := by
  obtain ⟨kept, within, rfl | lost⟩ := h
  · rcases mergeFile_cases merged with same | same | ⟨_, _, _, _, rfl, rfl, lines⟩
    · exact ⟨now, within, .inl same.1⟩
    · exact ⟨now, within, .inr (same.2 ▸ known)⟩
    · exact ⟨_, within.merged lines, .inl rfl⟩
  · exact ⟨kept, within, .inr lost⟩

theorem keptOr_takeBack {branch base back mine last now} {had : File → Prop}
    (h : desk.plan branch head = some (base, back)) (taken : back.of lines path mine = some (last, now))
    (shared : had (base.find path)) (applied : ∀ apply ∈ desk.reverted branch head, had (apply.version.source.file path)) :
    had last ∧ KeptOr lines had mine now := by
  simp only [Desk.plan, bind, Option.bind_eq_some_iff, Option.some.injEq, Prod.mk.injEq] at h
  obtain ⟨_, _, _, _, stays, _, isBase, rfl⟩ := h
  rw [isBase] at taken
  have starts : ∀ tree ∈ (desk.reverted branch head).map (·.version.source.files) ++ [base], had (Map.find tree path) := by
    grind [Version.file]
  refine of_foldlM (fun state : File × File => had state.1 ∧ KeptOr lines had mine state.2) taken
    ⟨starts _ ?_, mine, .same, .inl rfl⟩ ?_
  · cases desk.reverted branch head <;> simp
  · intro step mem before after kept stepped
    obtain ⟨result, merged, rfl⟩ := Option.map_eq_some_iff.mp stepped
    exact ⟨starts _ (List.mem_of_mem_tail (List.of_mem_zip (List.mem_filter.mp mem).1).2), kept.2.merge kept.1 merged⟩

theorem written_takeBack {branch base back} (h : desk.plan branch head = some (base, back)) :
    back.written = (desk.reverted branch head).flatMap (·.written) := by
  simp only [Desk.plan, bind, Option.bind_eq_some_iff, Option.some.injEq, Prod.mk.injEq] at h
  obtain ⟨_, _, _, _, _, _, _, rfl⟩ := h
  rfl

end Shepherd.Directory
