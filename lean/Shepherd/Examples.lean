import Shepherd.Laws.Compensation
import Shepherd.Laws.Concurrency
import Shepherd.Laws.Directory
import Shepherd.Laws.History
import Shepherd.Laws.Merging
import Shepherd.Laws.MetaAgents
import Shepherd.Laws.Requests
import Shepherd.Laws.Storage
import Shepherd.Laws.Supervision
import Shepherd.Laws.Tasks
import Shepherd.Spec.Sample

/-! Each law, applied to a concrete case that meets all of its hypotheses. So none of them is vacuous. -/

namespace Shepherd.Examples

open Sample

def project : Tree := [(0, [1, 2, 3]), (1, [4, 5, 6])]

/-- Two forks each edit a file, one of them after two compensable calls. Then the parent edits a file too. -/
def branching : List Op := [
  ⟨0, .fork 0⟩, ⟨0, .fork 0⟩,
  ⟨1, .emit (.tool .compensable 1)⟩, ⟨1, .emit (.tool .compensable 2)⟩, ⟨1, .emit (.shell (.setLine 0 0 7))⟩,
  ⟨2, .emit (.write 1 [8, 8, 8])⟩,
  ⟨0, .emit (.shell (.setLine 0 2 9))⟩]

/-- The heads of scopes 0, 1 and 2 are commits 10, 6 and 8. -/
def store : Store := (Store.init project).after env branching

theorem valid : store.Valid := every_store_is_valid env project branching

def later : List Op := [⟨1, .emit (.shell (.remove 0))⟩, ⟨2, .merge 6⟩, ⟨1, .revert 2⟩]

section History

example := trace_only_grows env store later
example := @commits_never_change env store 6 later (by decide)
example := @fork_starts_at_its_commit env store { head := 10 } 0 6 later (by decide) rfl
example := @scopes_are_isolated env store 0 later valid (by decide) (by decide)
example := @discarded_fork_leaves_no_mark env store { head := 10 } 0 10
  [⟨3, .emit (.shell (.remove 0))⟩, ⟨3, .fork 12⟩, ⟨4, .merge 8⟩] valid rfl (by decide)
example := @revert_restores_its_commit env store { head := 10 } 0 6 later (by decide) rfl rfl
example := @revert_can_be_undone env store { head := 6 } 1 2 valid rfl rfl (by decide)

end History

section Tasks

def noRemoving : Handler
  | .shell (.remove _) => some .deny
  | _ => none

/-- Edits a file, tries to remove it, and copies it elsewhere. -/
def copying (target : Path) : Program :=
  .perform (.shell (.setLine 1 0 0)) fun _ => .perform (.shell (.remove 1)) fun _ => .perform (.read 1) fun
    | .value text => .perform (.write target text) fun _ => .done (.value text)
    | other => .done other

def guarded : Store := store.after env [⟨0, .intercept noRemoving⟩]

def copy : TaskRun := ⟨env, guarded, 0, { head := 10, handlers := [noRemoving] }, copying 2, rfl, rfl⟩

example : ∃ final, Direct copy.scope.handlers (copy.store.oracle env) copy.state copy.task (.value [0, 5, 6]) final
    [.shell (.setLine 1 0 0), .read 1, .write 2 [0, 5, 6]] :=
  ⟨stateAfter copy.state copy.whole.steps, (recording_changes_nothing copy _ _ _).mpr (by decide)⟩

example := run_records_its_steps copy

/-- A fork between the denial and its outcome, made after other scopes have moved on. -/
def midway : List Op := later ++ [⟨0, .fork (copy.commit 4)⟩]

example := @resume_repeats_nothing copy env midway 3 4 [noRemoving] (by decide) rfl
example := @resume_gives_the_same_run copy env midway 3 4 (by decide) rfl (by decide)

example := @replay_equals_a_full_run copy env later 0 10 { head := 21, handlers := [noRemoving] } (copying 3)
  (by decide) rfl rfl rfl

example : ((copy.andThen later).step env ⟨0, .replay (some (copying 3))⟩).1 =
    .replayed (.value [0, 5, 6]) (some (copy.commit 8)) := by decide

def chat : TaskRun := ⟨env, store, 0, { head := 10 }, agent 5 [.system, .prompt [1]], rfl, rfl⟩

example := @fork_extends_its_parents_requests chat env [⟨0, .fork (chat.commit 4)⟩] 3 4 5 _ [] rfl (by decide) rfl

example : (requestsOf chat.whole.steps).map (·.length) = [2, 4, 6] := by decide

end Tasks

section Supervision

example := watching_changes_nothing env store [{ scope := 1 }] (⟨2, .watch⟩ :: later)
example := worlds_hold_stores env { toStore := store } later
example := looking_changes_nothing oracle [] [noRemoving] {} (copying 2)

example : (World.play env { toStore := store } (⟨1, .watch⟩ :: later)).2.watchers.map (·.seen) = [[11, 12]] := by
  decide

example := @denied_intent_changes_nothing env guarded copy.scope 0 (.shell (.remove 1)) rfl rfl (by decide)
example := @denial_in_a_task_changes_nothing copy (copy.whole.steps.take 3) (copy.whole.steps.drop 4)
  ⟨.intercept [.deny], stateAfter copy.state (copy.whole.steps.take 3), none⟩ [.deny] (by decide) rfl (by decide)

end Supervision

section Merging

instance (trace : Trace) (head id : CommitId) : Decidable (trace.Includes head id) :=
  decidable_of_iff _ Trace.mem_reach_one

example := @merge_into_unchanged_parent env (store.after env [⟨0, .fork 0⟩]) { head := 0 } 3 6 rfl rfl (by decide)

/-- Commit 4 has recorded two calls since commit 0, and has the same files. -/
example := @merge_into_unchanged_files env (store.after env [⟨0, .fork 4⟩]) { head := 4 } 3 8 0 rfl rfl
  (by decide) (by decide) (by decide) fun _ => rfl

theorem siblings : store.trace.Siblings 10 0 6 8 := by
  refine ⟨by decide, fun id one => ?_⟩
  have all : ∀ id ∈ store.trace.reach [6], store.trace.Includes 8 id → store.trace.Includes 10 id := by decide
  exact all id (Trace.mem_reach_one.mpr one)

theorem disjoint : DisjointChanges project (store.trace.state 6).files (store.trace.state 8).files
  | 0 => .inr rfl
  | _ + 1 => .inl rfl

example := @disjoint_merges_commute env store { head := 10 } 0 0 6 8 [(0, [7, 2, 9]), (1, [8, 8, 8])] rfl rfl
  siblings disjoint (by decide)

example := @conflict_changes_nothing env (store.after env [⟨0, .emit (.shell (.remove 1))⟩]) 0 8 [1] (by decide)

end Merging

section Compensation

example := compensations_run_in_reverse env store ⟨1, .discard⟩
example := compensations_run_once env project (branching ++ [⟨1, .discard⟩, ⟨0, .fork 6⟩, ⟨3, .discard⟩])
example := @abandoned_calls_are_compensated env store { head := 6 } 1 .discard rfl rfl (.inl rfl)

example : (store.after env [⟨1, .discard⟩, ⟨0, .fork 6⟩, ⟨3, .discard⟩]).compensated = [4, 2] := by decide
example : (store.after env [⟨0, .merge 6⟩, ⟨1, .discard⟩]).compensated = [] := by decide

end Compensation

section Concurrency

open Concurrent

/-- A race between a slow thinker and a subtask, beside a third effect. -/
def racing : Task := .gather (.race (.sequence (.call 0 0) (.call 1 2)) (.subtask 2 (.call 3 0))) (.call 4 0)

def work (count : Nat) : List Move := List.replicate count .work

def schedule : List Move :=
  work 3 ++ [.arrive 0 5, .arrive 3 6] ++ work 6 ++ [.arrive 2 0] ++ work 2 ++ [.arrive 4 7] ++ work 2

def record : List Concurrent.Entry := (racing.toBody.run [] schedule).log.take 20

example : .did (.cancel 1) ∈ record ∧ (resultOf (actsOf record)).isSome := by decide
example := @replay_ignores_timing _ racing.toBody record (.cut schedule 20 .empty)

end Concurrency

section MetaAgents

/-- It has the three scopes of `store`, and is about to edit a file in one, merge that, and discard it. -/
def boss : Meta.Agent where
  plan := .request (.emit 2 (.write 1 [0, 0, 0])) fun _ => .request (.merge 0 2) fun _ => .request (.discard 2) fun _ => .done []
  scopes := [0, 1, 2]

example := @forked_meta_agent_is_isolated env store boss later valid (by decide)
example : (((boss.fork store store).2.steps env (boss.fork store store).1 3).1.scopes.map (·.live)) =
    [true, true, true, true, true, false] := by decide

end MetaAgents

section Directory

open Directory

/-- The user edits a file between the making of two branches, which are then merged both ways. -/
def crossing : List Directory.Op :=
  [.edit 0 (some [9, 2, 3]), .new, .change 0 1 (some [7, 5, 6]), .merge 0 1, .merge 1 0]

def desk : Desk := (Desk.init project).after lines crossing

example := apply_keeps_user_changes lines project crossing (branch := 1) (head := desk.branches[1]'(by decide))
  (List.getElem?_eq_getElem _) 0
example : [0, 1].map (desk.step lines (.apply 1)).2.directory.file = [some [9, 2, 3], some [7, 5, 6]] := by decide

end Directory

section Storage

open Storage

/-- A writer stores two objects and crashes. A second begins to collect garbage, and a third stores one of them again. -/
def busy : List Storage.Op :=
  [.start, .write 0 (.put 1), .write 0 (.put 2), .crash 0, .start, .write 1 .prune, .start, .write 2 (.put 1)]

example := @crash_keeps_acknowledged_commits busy [.crash 2, .write 1 (.sweep [1, 2]), .crash 1] _ 2 0 [1] none rfl
  (by simp)
example := @gc_keeps_reachable busy _ 1 (.sweep [1, 2]) rfl rfl
example : [1, 2].map (System.after {} (busy ++ [.write 1 (.sweep [1, 2])])).objects = [some 2, none] := by decide

end Storage

end Shepherd.Examples
