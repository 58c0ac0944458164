import Shepherd.Lemmas.Trace

/-! The trace machine one step at a time, which is how a run is cut at any commit and put together again. -/

namespace Shepherd

variable {oracle other : Oracle} {handlers : List Handler} {state : State} {point point' twin twin' : Point}
  {step : Step}

@[simp] theorem Oracle.after_nil : oracle.after [] = oracle := rfl

@[simp] theorem Oracle.after_after {one two} : (oracle.after one).after two = oracle.after (one ++ two) := by
  funext past; simp [after]

/-- The first step that `carryOn` takes, and where that leads. -/
def Point.next (oracle : Oracle) (handlers : List Handler) (state : State) : Point → Option (Step × Point)
  | .ready (.done result) => some (⟨.finish result, state, none⟩, .ended result)
  | .ready (.perform intent next) => some (⟨.intent intent, state, none⟩, .waiting intent [] next)
  | .waiting intent verdicts next =>
    if verdicts = [] ∧ consult handlers intent ≠ [] then
      some (⟨.intercept (consult handlers intent), state, none⟩, .waiting intent (consult handlers intent) next)
    else
      let settled := settle oracle state intent verdicts
      some (⟨.outcome settled.outcome, settled.state, settled.performed⟩, .ready (next settled.outcome))
  | .ended _ => none

theorem carryOn_of_next (h : point.next oracle handlers state = some (step, point')) :
    carryOn oracle handlers state point =
      (carryOn (oracle.after step.performed.toList) handlers step.state point').behind [step] := by
  unfold Point.next at h
  split at h
  · cases h; rfl
  · cases h; rfl
  · next intent verdicts next =>
    split at h <;> cases h
    · simp_all [carryOn, complete, Run.behind]
    · by_cases verdicts = [] <;> simp_all [carryOn, complete, Run.behind]
  · cases h

theorem next_of_carryOn {later result} (h : carryOn oracle handlers state point = ⟨step :: later, result⟩) :
    ∃ point', point.next oracle handlers state = some (step, point') ∧
      carryOn (oracle.after step.performed.toList) handlers step.state point' = ⟨later, result⟩ := by
  cases moved : point.next oracle handlers state with
  | none =>
    unfold Point.next at moved
    (repeat' split at moved) <;> simp_all [carryOn]
  | some pair =>
    rw [carryOn_of_next moved] at h
    simp only [Run.behind, List.singleton_append, Run.mk.injEq, List.cons.injEq] at h
    obtain ⟨⟨rfl, rfl⟩, rfl⟩ := h
    exact ⟨pair.2, rfl, rfl⟩

theorem accept_of_next (h : point.next oracle handlers state = some (step, point')) :
    point.accept step.event = some point' := by
  unfold Point.next at h
  (repeat' split at h) <;> cases h <;> simp [Point.accept]

/-- Where a task stands after repeating all of these steps, if it does. -/
def Point.acceptAll (point : Point) : List Step → Option Point
  | [] => some point
  | step :: later => (point.accept step.event).bind (·.acceptAll later)

theorem acceptAll_append {one two} : point.acceptAll (one ++ two) = (point.acceptAll one).bind (·.acceptAll two) := by
  induction one generalizing point <;> simp_all [Point.acceptAll, Option.bind_assoc]

theorem follow_of_acceptAll {steps} (h : point.acceptAll steps = some point') :
    follow point (steps.map (·.event)) = (steps.length, point') := by
  induction steps generalizing point with
  | nil => simp_all [Point.acceptAll, follow]
  | cons step later ih =>
    obtain ⟨middle, first, rest⟩ := Option.bind_eq_some_iff.mp h
    simp [follow, first, ih rest]

theorem acceptAll_of_follow {steps : List Step} {count} (h : follow point (steps.map (·.event)) = (count, point')) :
    count ≤ steps.length ∧ point.acceptAll (steps.take count) = some point' ∧
      ∀ step, steps[count]? = some step → point'.accept step.event = none := by
  induction steps generalizing point count with
  | nil => cases h; simp [Point.acceptAll]
  | cons step later ih =>
    simp only [List.map_cons, follow] at h
    split at h <;> cases h
    · simp_all [Point.acceptAll]
    · next middle first => simpa [Point.acceptAll, first] using ih (point := middle) rfl

/-- A run, cut anywhere: the task repeats the first part, and carrying on from there gives the second. -/
theorem cut_run {first rest result} (h : carryOn oracle handlers state point = ⟨first ++ rest, result⟩) :
    ∃ point', point.acceptAll first = some point' ∧
      carryOn (oracle.after (effectsOf first)) handlers (stateAfter state first) point' = ⟨rest, result⟩ := by
  induction first generalizing oracle state point with
  | nil => exact ⟨point, rfl, h⟩
  | cons step later ih =>
    obtain ⟨middle, moved, h⟩ := next_of_carryOn h
    simpa [Point.acceptAll, accept_of_next moved, stateAfter] using ih h

theorem settle_congr {intent verdicts}
    (same : ∀ effect, (settle oracle state intent verdicts).performed = some effect →
      other [] state effect =
        ((settle oracle state intent verdicts).state, (settle oracle state intent verdicts).outcome)) :
    settle other state intent verdicts = settle oracle state intent verdicts := by
  induction verdicts generalizing intent with
  | nil => simp_all [settle]
  | cons verdict later ih => cases verdict <;> first | rfl | exact ih same

def Point.pending : Point → Option (Intent × List Verdict)
  | .waiting intent verdicts _ => some (intent, verdicts)
  | _ => none

/-- A task that accepts another's step would take that very step, given the same outcome. -/
theorem next_of_accept (moved : point.next oracle handlers state = some (step, point'))
    (aligned : twin.pending = point.pending) (accepted : twin.accept step.event = some twin')
    (given : other.givesStep state step = true) :
    twin.next other handlers state = some (step, twin') ∧ twin'.pending = point'.pending := by
  unfold Point.next at moved
  split at moved
  · cases moved
    rcases twin with (_ | _) | _ | _ <;> grind [Point.accept, Point.next, Point.pending]
  · cases moved
    rcases twin with (_ | _) | _ | _ <;> grind [Point.accept, Point.next, Point.pending]
  · next intent verdicts next =>
    cases twin <;> cases aligned
    split at moved <;> cases moved <;> cases accepted
    · simp_all [Point.next, Point.pending]
    · next decided =>
      have same : settle other state intent verdicts = settle oracle state intent verdicts :=
        settle_congr fun effect h => by simpa [Oracle.givesStep, h] using given
      simp only [Point.next, if_neg decided, same, Point.pending, and_self]
  · cases moved

/-- A task that accepts the first part of another's run would make that part itself, given the same outcomes. -/
theorem join_run {first rest result} (h : carryOn oracle handlers state point = ⟨first ++ rest, result⟩)
    (aligned : twin.pending = point.pending) (accepted : twin.acceptAll first = some twin')
    (given : other.gives state first = true) :
    carryOn other handlers state twin =
      (carryOn (other.after (effectsOf first)) handlers (stateAfter state first) twin').behind first := by
  induction first generalizing oracle other state point twin with
  | nil => cases accepted; rfl
  | cons step later ih =>
    obtain ⟨middle, moved, h⟩ := next_of_carryOn h
    obtain ⟨twinMiddle, one, more⟩ := Option.bind_eq_some_iff.mp accepted
    simp only [Oracle.gives, Bool.and_eq_true] at given
    obtain ⟨twinMoved, aligned⟩ := next_of_accept moved aligned one given.1
    rw [carryOn_of_next twinMoved, ih h aligned more given.2]
    simp [Run.behind, stateAfter]

theorem ended_of_no_steps {result} (h : carryOn oracle handlers state point = ⟨[], result⟩) :
    point = .ended result := by
  rcases point with (_ | _) | _ | _ <;> simp_all [carryOn, execute, complete, Run.behind]

theorem acceptAll_carryOn : point.acceptAll (carryOn oracle handlers state point).steps =
    some (.ended (carryOn oracle handlers state point).result) := by
  rcases h : carryOn oracle handlers state point with ⟨steps, result⟩
  rw [← List.append_nil steps] at h
  obtain ⟨last, accepted, over⟩ := cut_run h
  rw [accepted, ended_of_no_steps over]

/-- A run depends on the oracle only through the outcomes that it got. -/
theorem carryOn_of_gives {steps result} (h : carryOn oracle handlers state point = ⟨steps, result⟩)
    (given : other.gives state steps = true) : carryOn other handlers state point = ⟨steps, result⟩ := by
  rw [← List.append_nil steps] at h
  obtain ⟨last, accepted, over⟩ := cut_run h
  rw [join_run h rfl accepted given, ended_of_no_steps over]
  simp [carryOn, Run.behind]

theorem scripted_after_cons {later} :
    (oracle.scripted (step :: later)).after step.performed.toList = oracle.scripted later := by
  funext past
  cases h : step.performed <;> simp [Oracle.scripted, Oracle.after, h]

theorem scripted_after {steps} : (oracle.scripted steps).after (effectsOf steps) = oracle := by
  induction steps with
  | nil => rfl
  | cons step later ih => rw [effectsOf_cons, ← Oracle.after_after, scripted_after_cons, ih]

theorem scripted_gives {steps} : (oracle.scripted steps).gives state steps = true := by
  induction steps generalizing state with
  | nil => rfl
  | cons step later ih =>
    rw [Oracle.gives, scripted_after_cons, ih, Bool.and_true, Oracle.givesStep]
    split <;> simp_all [Oracle.scripted]

def Event.isEffect : Event → Bool
  | .intent _ | .intercept _ | .outcome _ => true
  | _ => false

theorem shape_of_execute (task : Program) :
    ∃ effects final, (execute oracle handlers state task).steps =
        effects ++ [⟨.finish (execute oracle handlers state task).result, final, none⟩] ∧
      ∀ step ∈ effects, step.event.isEffect = true := by
  induction task generalizing oracle state with
  | done result => exact ⟨[], state, rfl, by simp⟩
  | perform intent next ih =>
    simp only [execute, Run.behind]
    obtain ⟨effects, final, shape, all⟩ := @ih (complete oracle handlers state intent []).2.outcome
      (oracle.after (complete oracle handlers state intent []).2.performed.toList)
      (complete oracle handlers state intent []).2.state
    refine ⟨⟨.intent intent, state, none⟩ :: (complete oracle handlers state intent []).1 ++ effects, final,
      by simp [shape], ?_⟩
    simp only [complete]
    grind [Event.isEffect]

theorem settle_consult {intent} : settle oracle state intent (consult handlers intent) =
    match gate handlers intent with
    | .inl outcome => ⟨outcome, state, none⟩
    | .inr effect => ⟨(oracle [] state effect).2, (oracle [] state effect).1, some effect⟩ := by
  induction handlers generalizing intent with
  | nil => rfl
  | cons handler inner ih => rcases h : handler intent with _ | _ | _ | _ <;> simp [consult, gate, h, settle, ih]

@[simp] theorem settled_complete {intent} :
    (complete oracle handlers state intent []).2 = settle oracle state intent (consult handlers intent) := rfl

@[simp] theorem stateAfter_complete {intent before} :
    stateAfter before (complete oracle handlers state intent []).1 =
      (settle oracle state intent (consult handlers intent)).state := by
  simp [complete, stateAfter]

@[simp] theorem effectsOf_complete {intent} :
    effectsOf (complete oracle handlers state intent []).1 =
      (settle oracle state intent (consult handlers intent)).performed.toList := by
  by_cases h : consult handlers intent = [] <;> simp [complete, h]

theorem direct_iff_execute {task result final effects} :
    Direct handlers oracle state task result final effects ↔
      (execute oracle handlers state task).result = result ∧
      stateAfter state (execute oracle handlers state task).steps = final ∧
      effectsOf (execute oracle handlers state task).steps = effects := by
  constructor
  · intro direct
    induction direct <;> simp_all [execute, Run.behind, stateAfter, settle_consult]
  · rintro ⟨rfl, rfl, rfl⟩
    induction task generalizing oracle state with
    | done result => exact .done
    | perform intent next ih =>
      cases gated : gate handlers intent <;> simp [execute, Run.behind, stateAfter, settle_consult, gated]
      · exact .stopped gated (ih _)
      · exact .performed gated (ih _)

end Shepherd
