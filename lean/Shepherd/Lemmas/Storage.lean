import Shepherd.Spec.Storage

/-! The invariant that makes `gc` safe beside writers, and that every transaction and crash keeps. -/

namespace Shepherd.Storage

variable {system next : System} {writer : Writer} {commit : Commit}

theorem Commit.mem_history : commit ∈ commit.history := by cases commit <;> simp [history]

theorem Commit.history_trans {one other : Commit} (h : one ∈ commit.history) (deeper : other ∈ one.history) :
    other ∈ commit.history := by
  induction commit <;> grind [history]

/-- The object is there, and a running sweep will leave it. -/
def System.Safe (system : System) (key : Key) : Prop :=
  ∃ newest, system.objects key = some newest ∧ ∀ sweep, system.sweep = some sweep → key ∈ sweep.used ∨ sweep.horizon ≤ newest

structure System.Sound (system : System) : Prop where
  closed : ∀ commit ∈ system.commits, ∀ each ∈ commit.history, each ∈ system.commits
  heads : ∀ commit, some commit ∈ system.branches → commit ∈ system.commits
  sources : ∀ apply ∈ system.applies, apply.source ∈ system.commits
  files : ∀ commit ∈ system.commits, ∀ key ∈ commit.objects, system.Safe key
  undos : ∀ apply ∈ system.applies, ∀ key ∈ apply.objects, system.Safe key
  holds : ∀ writer ∈ system.writers, ∀ key ∈ writer.holds, ∃ newest, system.objects key = some newest ∧ writer.number ≤ newest
  horizon : ∀ sweep, system.sweep = some sweep →
    sweep.horizon ≤ system.nextWriter ∧ ∀ writer ∈ system.writers, sweep.horizon ≤ writer.number

theorem sound_start : System.Sound {} := by
  constructor <;> simp [Commit.history, Commit.objects]

theorem foldr_min_le {numbers : List Nat} {top : Nat} :
    numbers.foldr min top ≤ top ∧ ∀ number ∈ numbers, numbers.foldr min top ≤ number := by
  induction numbers <;> grind

theorem mem_of_head {branch} (h : system.head branch = some commit) : some commit ∈ system.branches :=
  List.mem_of_getElem? (Option.join_eq_some_iff.mp h)

theorem mem_of_find {number} (h : system.find number = some commit) : commit ∈ system.commits :=
  List.mem_of_find?_eq_some h

namespace System.Sound

theorem held (sound : system.Sound) (alive : writer ∈ system.writers) {key} (h : key ∈ writer.holds) :
    system.Safe key := by
  obtain ⟨newest, stored, le⟩ := sound.holds writer alive key h
  exact ⟨newest, stored, fun sweep running => .inr (Nat.le_trans ((sound.horizon sweep running).2 writer alive) le)⟩

theorem roots (sound : system.Sound) (h : commit ∈ system.roots) : commit ∈ system.commits := by
  have := sound.heads
  have := sound.sources
  simp only [System.roots, List.mem_append, List.mem_filterMap, List.mem_map, List.mem_filter] at h
  grind

theorem whole (sound : system.Sound) (h : commit ∈ system.commits) : system.Holds commit := fun each mem =>
  ⟨sound.closed _ h _ mem, fun key needed =>
    let ⟨_, stored, _⟩ := sound.files each (sound.closed _ h _ mem) key needed
    by simp [Has, stored]⟩

theorem valid (sound : system.Sound) : system.Valid :=
  ⟨fun _ mem => sound.whole ((List.mem_append.mp mem).elim id sound.roots), fun apply mem key needed =>
    let ⟨_, stored, _⟩ := sound.undos apply mem key needed
    by simp [Has, stored]⟩

end System.Sound

theorem newCommit_extends {branch objects other} (h : system.newCommit writer branch objects other = some commit) :
    ∃ parent, system.head branch = some parent ∧ parent ∈ commit.history := by
  simp only [System.newCommit, bind, Option.bind_eq_some_iff] at h
  obtain ⟨parent, found, h⟩ := h
  have := @Commit.mem_history parent
  cases other <;> simp only [Option.bind_eq_some_iff] at h <;> grind [Commit.history]

theorem newCommit_objects {branch objects other} (h : system.newCommit writer branch objects other = some commit) :
    commit.objects = objects := by
  cases other <;> simp only [System.newCommit, bind, Option.bind_eq_some_iff] at h <;> grind [Commit.objects]

theorem newCommit_sound {branch objects other} (sound : system.Sound) (alive : writer ∈ system.writers)
    (h : system.newCommit writer branch objects other = some commit) :
    (∀ each ∈ commit.history, each ∈ commit :: system.commits) ∧ ∀ key ∈ commit.objects, system.Safe key := by
  simp only [System.newCommit, bind, Option.bind_eq_some_iff] at h
  obtain ⟨parent, found, h⟩ := h
  have stored := sound.heads _ (mem_of_head found)
  have := sound.closed _ stored
  have := sound.files _ stored
  have := @sound.held _ _ alive
  cases other with
  | none =>
    simp only [Option.ite_none_right_eq_some, Option.some.injEq, List.subset_def] at h
    obtain ⟨known, rfl⟩ := h
    grind [Commit.history, Commit.objects]
  | some number =>
    simp only [Option.bind_eq_some_iff, Option.ite_none_right_eq_some, Option.some.injEq, List.subset_def] at h
    obtain ⟨other, found, known, rfl⟩ := h
    have := sound.closed _ (mem_of_find found)
    have := sound.files _ (mem_of_find found)
    grind [Commit.history, Commit.objects]

theorem sound_put {key} (sound : system.Sound) (h : system.write writer (.put key) = some next) : next.Sound := by
  have safe : ∀ each, system.Safe each → next.Safe each := by
    rintro each ⟨newest, stored, kept⟩
    cases h
    by_cases same : each = key
    · exact ⟨max writer.number newest, by simp [← same, stored], by grind⟩
    · exact ⟨newest, by simp [same, stored], kept⟩
  cases h
  refine ⟨sound.closed, sound.heads, sound.sources, fun c mem k needed => safe _ (sound.files c mem k needed),
    fun a mem k needed => safe _ (sound.undos a mem k needed), ?_, ?_⟩
  · simp only [List.forall_mem_map]
    intro each alive other held
    have := sound.holds each alive other
    by_cases same : other = key
    · exact ⟨_, if_pos same, by grind⟩
    · grind
  · have := sound.horizon
    simp only [List.forall_mem_map]
    grind

theorem sound_prune (sound : system.Sound) (h : system.write writer .prune = some next) :
    next.Sound ∧ ∀ root ∈ system.roots, root ∈ next.commits := by
  simp only [System.write, Option.ite_none_left_eq_some, Option.some.injEq] at h
  have kept : ∀ root ∈ system.roots, root ∈ next.commits := fun root mem => by
    simpa [← h.2, sound.roots mem] using ⟨root, mem, Commit.mem_history⟩
  obtain ⟨_, rfl⟩ := h
  refine ⟨⟨?_, fun _ mem => kept _ (by simp [System.roots, mem]),
    fun apply mem => kept _ (by simp only [System.roots, List.mem_append, List.mem_map]; grind), ?_, ?_, sound.holds, ?_⟩, kept⟩
  · simp only [List.mem_filter, List.mem_flatMap, decide_eq_true_eq]
    rintro commit ⟨stored, root, isRoot, behind⟩ each mem
    exact ⟨sound.closed _ stored _ mem, root, isRoot, Commit.history_trans behind mem⟩
  · intro commit mem key needed
    obtain ⟨newest, stored, _⟩ := sound.files commit (List.mem_filter.mp mem).1 key needed
    refine ⟨newest, stored, ?_⟩
    rintro _ ⟨⟩
    exact .inl (List.mem_append_left _ (List.mem_flatMap_of_mem mem needed))
  · intro apply mem key needed
    obtain ⟨newest, stored, _⟩ := sound.undos apply mem key needed
    refine ⟨newest, stored, ?_⟩
    rintro _ ⟨⟩
    exact .inl (List.mem_append_right _ (List.mem_flatMap_of_mem mem needed))
  · rintro _ ⟨⟩
    exact ⟨foldr_min_le.1, fun each alive => foldr_min_le.2 _ (List.mem_map_of_mem alive)⟩

theorem sound_sweep {batch} (sound : system.Sound) (h : system.write writer (.sweep batch) = some next) :
    next.Sound := by
  obtain ⟨sweep, running, same⟩ := Option.map_eq_some_iff.mp h
  have safe : ∀ key, system.Safe key → next.Safe key := by
    rintro key ⟨newest, stored, kept⟩
    subst same
    exact ⟨newest, by have := kept sweep running; simp [stored]; grind, kept⟩
  subst same
  refine ⟨sound.closed, sound.heads, sound.sources, fun c mem k needed => safe _ (sound.files c mem k needed),
    fun a mem k needed => safe _ (sound.undos a mem k needed), fun each alive key held => ?_, sound.horizon⟩
  obtain ⟨newest, stored, le⟩ := sound.holds each alive key held
  have := (sound.horizon sweep running).2 each alive
  exact ⟨newest, by simp [stored]; grind, le⟩

/-- Forgetting writers, or the sweep, harms nothing. -/
theorem sound_forget {writers : List Writer} {sweep : Option Sweep} (sound : system.Sound)
    (fewer : ∀ each ∈ writers, each ∈ system.writers) (same : ∀ each, sweep = some each → system.sweep = some each) :
    System.Sound { system with writers, sweep } := by
  have safe : ∀ key, system.Safe key → System.Safe { system with writers, sweep } key :=
    fun key ⟨newest, stored, kept⟩ => ⟨newest, stored, fun each running => kept each (same each running)⟩
  exact ⟨sound.closed, sound.heads, sound.sources, fun c mem k needed => safe _ (sound.files c mem k needed),
    fun a mem k needed => safe _ (sound.undos a mem k needed), fun each alive => sound.holds each (fewer each alive),
    by have := sound.horizon; grind⟩

theorem sound_write {write} (sound : system.Sound) (alive : writer ∈ system.writers)
    (h : system.write writer write = some next) : next.Sound := by
  cases write with
  | put key => exact sound_put sound h
  | prune => exact (sound_prune sound h).1
  | sweep batch => exact sound_sweep sound h
  | endSweep => cases h; exact sound_forget sound (by simp) (by simp)
  | commit branch objects other =>
    obtain ⟨commit, made, rfl⟩ := Option.map_eq_some_iff.mp h
    obtain ⟨history, files⟩ := newCommit_sound sound alive made
    refine ⟨by have := sound.closed; grind, fun each mem => ?_, by have := sound.sources; grind,
      List.forall_mem_cons.mpr ⟨files, sound.files⟩, sound.undos, sound.holds, sound.horizon⟩
    have := sound.heads each
    rcases List.mem_or_eq_of_mem_set mem with mem | same <;> grind
  | fork number =>
    obtain ⟨commit, found, rfl⟩ := Option.map_eq_some_iff.mp h
    exact { sound with heads := by have := sound.heads; have := mem_of_find found; grind }
  | discard branch =>
    obtain ⟨_, _, rfl⟩ := Option.map_eq_some_iff.mp h
    exact { sound with heads := fun each mem => sound.heads each (by simpa using List.mem_or_eq_of_mem_set mem) }
  | apply number objects =>
    simp only [System.write, Option.bind_eq_some_iff, Option.ite_none_right_eq_some, Option.some.injEq] at h
    obtain ⟨source, found, known, rfl⟩ := h
    exact { sound with
      sources := List.forall_mem_cons.mpr ⟨mem_of_find found, sound.sources⟩
      undos := List.forall_mem_cons.mpr ⟨fun _ needed => sound.held alive (known needed), sound.undos⟩ }
  | undo =>
    simp only [System.write, Option.ite_none_left_eq_some, Option.some.injEq] at h
    obtain ⟨_, rfl⟩ := h
    exact { sound with
      sources := fun each mem => sound.sources each (List.mem_of_mem_tail mem)
      undos := fun each mem => sound.undos each (List.mem_of_mem_tail mem) }

theorem sound_step {op} (sound : system.Sound) (h : system.step op = some next) : next.Sound := by
  cases op with
  | start =>
    cases h
    exact { sound with
      holds := List.forall_mem_cons.mpr ⟨by simp, sound.holds⟩
      horizon := by have := sound.horizon; grind }
  | write number write =>
    obtain ⟨writer, found, h⟩ := Option.bind_eq_some_iff.mp h
    exact sound_write sound (List.mem_of_find?_eq_some found) h
  | crash number =>
    cases h
    exact sound_forget sound (fun _ mem => (List.mem_filter.mp mem).1) fun _ same => (Option.filter_eq_some_iff.mp same).1

theorem sound_after {ops} (sound : system.Sound) : (system.after ops).Sound := by
  induction ops generalizing system with
  | nil => exact sound
  | cons op later ih =>
    refine ih (system := (system.step op).getD system) ?_
    cases h : system.step op with
    | none => exact sound
    | some next => exact sound_step sound h

theorem gc_leaves {write : Write} (sound : system.Sound) (isGc : write.isGc) (h : system.write writer write = some next) :
    (∀ root ∈ system.roots, root ∈ next.commits) ∧ next.applies = system.applies ∧ next.writers = system.writers := by
  cases write with
  | prune =>
    refine ⟨(sound_prune sound h).2, ?_⟩
    simp only [System.write] at h
    grind
  | sweep batch =>
    obtain ⟨_, _, rfl⟩ := Option.map_eq_some_iff.mp h
    exact ⟨fun _ => sound.roots, rfl, rfl⟩
  | endSweep => cases h; exact ⟨fun _ => sound.roots, rfl, rfl⟩
  | _ => cases isGc

/-- The branch's history has the commit. -/
def System.Leads (system : System) (branch : Nat) (commit : Commit) : Prop :=
  ∃ head, system.head branch = some head ∧ commit ∈ head.history

theorem leads_write {write branch} (leads : system.Leads branch commit) (kept : write ≠ .discard branch)
    (h : system.write writer write = some next) : next.Leads branch commit := by
  obtain ⟨head, found, mem⟩ := leads
  have entry := Option.join_eq_some_iff.mp found
  cases write with
  | commit target objects other =>
    obtain ⟨new, made, rfl⟩ := Option.map_eq_some_iff.mp h
    obtain ⟨parent, isHead, behind⟩ := newCommit_extends made
    by_cases same : target = branch
    · exact ⟨new, by grind [System.head], Commit.history_trans (by grind) mem⟩
    · exact ⟨head, by grind [System.head], mem⟩
  | _ =>
    simp only [System.write, Option.map_eq_some_iff, Option.bind_eq_some_iff] at h
    exact ⟨head, by grind [System.head], mem⟩

theorem leads_after {ops : List Op} {branch} (leads : system.Leads branch commit)
    (kept : ∀ writer, .write writer (.discard branch) ∉ ops) : (system.after ops).Leads branch commit := by
  induction ops generalizing system with
  | nil => exact leads
  | cons op later ih =>
    refine ih (system := (system.step op).getD system) ?_ (by grind)
    cases h : system.step op with
    | none => exact leads
    | some next =>
      cases op with
      | write number write =>
        obtain ⟨_, _, h⟩ := Option.bind_eq_some_iff.mp h
        exact leads_write leads (by have := kept number; grind) h
      | _ => cases h; exact leads

end Shepherd.Storage
