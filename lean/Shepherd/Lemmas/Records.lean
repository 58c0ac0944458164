import Shepherd.Lemmas.Machine
import Shepherd.Lemmas.Step

/-! What `resume` and `replay` find at a commit that a run made, whatever has happened since. -/

namespace Shepherd.TaskRun

open Store

variable (run : TaskRun) {ops : List Op} {count : Nat}

def author : Option Author := some ⟨run.store.trace.length, run.task⟩

/-- The task's record as of so many steps after its start. -/
def record (count : Nat) : Record :=
  ⟨⟨⟨⟨.start, run.state, none⟩, run.scope.head, run.author⟩, run.store.trace.length⟩,
    entriesOf (run.store.trace.length + 1) run.store.trace.length run.author (run.whole.steps.take count)⟩

theorem step_eq : run.store.step run.env ⟨run.number, .run run.task⟩ =
    (.result run.whole.result, run.store.apply run.number
      { scope := run.scope, steps := ⟨.start, run.state, none⟩ :: run.whole.steps, author := run.author }) := by
  simp [step_of_found run.found, plan, run.live, Store.run, whole, state, author]

theorem at_commit (inside : count ≤ run.whole.steps.length) :
    (run.andThen ops).trace.log (run.commit count) =
      run.store.trace.log run.scope.head ++ (run.record count).start :: (run.record count).entries ∧
    (run.andThen ops).trace.state (run.commit count) = stateAfter run.state (run.whole.steps.take count) := by
  let part := run.store.trace.extend run.scope.head run.author
    (⟨.start, run.state, none⟩ :: run.whole.steps.take count)
  have head : run.commit count = part.2 := by simp [part, Trace.head_extend_cons, commit, inside]
  have known : run.commit count < part.1.length := by simp [part, commit]; omega
  have grown : part.1 <:+ (run.andThen ops).trace := by
    refine List.IsSuffix.trans ?_ (suffix_after (ops := ops))
    rw [step_eq, ← List.take_append_drop count run.whole.steps, ← List.cons_append]
    simp only [apply, Trace.extend_append]
    exact Trace.suffix_extend
  rw [Trace.log_of_suffix grown known, Trace.state_of_suffix grown known, head]
  exact ⟨Trace.log_extend, Trace.state_extend⟩

theorem steps_at_commit (inside : count ≤ run.whole.steps.length) :
    ((run.andThen ops).trace.log (run.commit count)).map (·.toStep) = run.opening ++ run.whole.steps.take count := by
  simp [(run.at_commit inside).1, record, opening]

theorem shape : ∃ effects final, run.whole.steps = effects ++ [⟨.finish run.whole.result, final, none⟩] ∧
    ∀ step ∈ effects, step.event.isEffect = true :=
  shape_of_execute run.task

theorem isEffect_before_end {step} (inside : count < run.whole.steps.length)
    (mem : step ∈ run.whole.steps.take count) : step.event.isEffect = true := by
  obtain ⟨effects, final, shape, all⟩ := run.shape
  rw [shape] at inside mem
  rw [List.take_append_of_le_length (by simp at inside; omega)] at mem
  exact all step (List.mem_of_mem_take mem)

theorem never_starts {step} (mem : step ∈ run.whole.steps) : step.event ≠ .start := by
  obtain ⟨effects, final, shape, all⟩ := run.shape
  rw [shape] at mem
  grind [Event.isEffect]

theorem records_at_commit (inside : count ≤ run.whole.steps.length) :
    ∃ others, records ((run.andThen ops).trace.log (run.commit count)) = others ++ [run.record count] := by
  rw [(run.at_commit inside).1]
  refine records_of_last_task rfl fun entry mem => ?_
  obtain ⟨mine, step⟩ := mem_entriesOf mem
  exact ⟨run.never_starts (List.mem_of_mem_take step), by simp [mine, author, record]⟩

theorem events_record : (run.record count).events = (run.whole.steps.take count).map (·.event) := by
  conv => rhs; rw [← steps_entriesOf (steps := run.whole.steps.take count) (author := run.author)
    (first := run.store.trace.length + 1) (parent := run.store.trace.length), List.map_map]
  rfl

theorem last_record (inside : count ≤ run.whole.steps.length) :
    (run.record count).last.id = run.commit count ∧ (run.record count).last.author = run.author ∧
      ((run.record count).last.event = .start ∨ (run.record count).last.toStep ∈ run.whole.steps.take count) := by
  cases count with
  | zero => simp [record, Record.last, entriesOf, commit]
  | succ n =>
    have lt : n < run.whole.steps.length := inside
    have mem : run.whole.steps[n] ∈ run.whole.steps.take (n + 1) := List.mem_take_iff_getElem.mpr ⟨n, by omega, rfl⟩
    simp only [record, Record.last, List.getLast?_eq_getElem?, getElem?_entriesOf]
    simp [Nat.min_eq_left inside, commit, Nat.add_assoc, mem]

theorem code_record (inside : count ≤ run.whole.steps.length) : (run.record count).code = run.task := by
  simp [Record.code, (run.last_record inside).2.1, author]

theorem not_failure {event : Event} (h : event.isEffect = true) : event.isFailure = false := by
  cases event <;> simp_all [Event.isEffect, Event.isFailure]

theorem no_failure {step} (inside : run.Resumable count) (mem : step ∈ run.whole.steps.take count) :
    step.event.isFailure = false := by
  rcases inside with before | ⟨_, succeeded⟩
  · exact not_failure (run.isEffect_before_end before mem)
  · obtain ⟨effects, final, shape, all⟩ := run.shape
    rcases List.mem_append.mp (shape ▸ List.mem_of_mem_take mem) with effect | last
    · exact not_failure (all step effect)
    · rwa [List.mem_singleton.mp last]

theorem forResume_record (inside : run.Resumable count) :
    (run.record count).forResume = run.record count := by
  have : ∀ entry ∈ (run.record count).entries, (!entry.event.isFailure) = true := fun entry mem => by
    simp [run.no_failure inside (mem_entriesOf mem).2]
  simp only [Record.forResume, List.filter_eq_self.mpr this]

theorem forReplay_record (inside : count ≤ run.whole.steps.length) :
    (run.record count).forReplay = run.record count := by
  have : ∀ entry ∈ (run.record count).entries.dropLast, (!entry.event.isFailure) = true := fun entry mem => by
    have step := List.mem_map_of_mem (f := (·.toStep)) mem
    rw [List.map_dropLast, record, steps_entriesOf, List.dropLast_eq_take, List.take_take] at step
    have := List.length_pos_of_mem (List.mem_of_mem_take step)
    simp [not_failure (run.isEffect_before_end (by simp; omega) step)]
  have whole (entries : List Entry) : entries.dropLast ++ entries.getLast?.toList = entries := by
    rcases List.eq_nil_or_concat entries with rfl | ⟨_, _, rfl⟩ <;> simp
  simp only [Record.forReplay, List.filter_eq_self.mpr this, whole]

/-- Resuming at a commit of the run carries on from the point that the task stood at there. -/
theorem resume_at_commit {env : Env} {number handlers point} (inside : run.Resumable count)
    (found : (run.andThen ops).scopes[number]? = some { head := run.commit count, handlers })
    (accepted : (Point.ready run.task).acceptAll (run.whole.steps.take count) = some point) :
    let rest := carryOn ((run.andThen ops).oracle env) handlers
      (stateAfter run.state (run.whole.steps.take count)) point
    let resumed := (run.andThen ops).step env ⟨number, .resume none⟩
    resumed.1 = .result rest.result ∧
    resumed.2.history number = some (run.opening ++ (run.whole.steps.take count ++ rest.steps)) ∧
    resumed.2.trace.effects = (run.andThen ops).trace.effects ++ effectsOf rest.steps := by
  have le : count ≤ run.whole.steps.length := by rcases inside with _ | ⟨_, _⟩ <;> omega
  obtain ⟨others, last⟩ := run.records_at_commit (ops := ops) le
  have chosen : unfinished ((run.andThen ops).trace.log (run.commit count)) (run.commit count) =
      some (run.record count) := by
    simp [unfinished, last, (run.last_record le).1]
  have length : (run.record count).entries.length = (run.whole.steps.take count).length := length_entriesOf
  simp only [step_of_found found, plan, resume, chosen, run.forResume_record inside, run.code_record le,
    events_record, Option.getD_none, follow_of_acceptAll accepted, length, Nat.lt_irrefl, if_true, if_false,
    (run.at_commit le).2, effects_apply, true_and, and_true]
  exact (history_apply (lt_of_found found)).trans (by simp [run.steps_at_commit le])

/-- A replay moves along the record as far as the task follows it, and carries on from there. -/
theorem replay_at_commit {env : Env} {number scope edited shared point} (inside : count ≤ run.whole.steps.length)
    (found : (run.andThen ops).scopes[number]? = some scope) (head : scope.head = run.commit count)
    (followed : follow (.ready edited) ((run.whole.steps.take count).map (·.event)) = (shared, point)) :
    let rest := carryOn ((run.andThen ops).oracle env) scope.handlers
      (stateAfter run.state (run.whole.steps.take shared)) point
    let replayed := (run.andThen ops).step env ⟨number, .replay (some edited)⟩
    replayed.1 = .replayed rest.result (if shared < count then some (run.commit (shared + 1)) else none) ∧
    replayed.2.history (run.andThen ops).scopes.length =
      some (run.opening ++ (run.whole.steps.take shared ++ rest.steps)) ∧
    replayed.2.trace.effects = (run.andThen ops).trace.effects ++ effectsOf rest.steps := by
  obtain ⟨others, last⟩ := run.records_at_commit (ops := ops) inside
  have within : shared ≤ count := by have := (acceptAll_of_follow followed).1; simp at this; omega
  have le := Nat.le_trans within inside
  have differing : ((run.record count).entries[shared]?.map (·.parent)).getD (run.record count).last.id =
        run.commit shared ∧
      (run.record count).entries[shared]?.map (·.id) =
        if shared < count then some (run.commit (shared + 1)) else none := by
    rw [(run.last_record inside).1]
    by_cases lt : shared < count
    · simp [record, getElem?_entriesOf, lt, commit, Nat.add_assoc, Nat.lt_of_lt_of_le lt inside]
    · simp [record, commit, show shared = count by omega, Nat.min_le_left]
  simp only [step_of_found found, plan, replay, head, last, List.getLast?_concat, run.forReplay_record inside,
    events_record, Option.getD_some, followed, differing, (run.at_commit le).2, effects_apply, true_and, and_true]
  exact (history_apply (lt_of_found found)).trans (by simp [run.steps_at_commit le])

theorem cut (count : Nat) :
    carryOn (run.store.oracle run.env) run.scope.handlers run.state (.ready run.task) =
      ⟨run.whole.steps.take count ++ run.whole.steps.drop count, run.whole.result⟩ := by
  rw [List.take_append_drop]; rfl

end Shepherd.TaskRun
