import Shepherd.Spec.Machine

/-! The graph of commits, and the records of tasks in it. -/

namespace Shepherd

/-- The task that made a commit: where it started, and the code that it was running. -/
structure Author where
  start : CommitId
  code : Program

structure Commit extends Step where
  parent : CommitId
  author : Option Author := none

def Commit.parents (commit : Commit) : List CommitId :=
  match commit.event with
  | .merge source => [commit.parent, source]
  | _ => [commit.parent]

/-- All commits, the newest first. The id of a commit is the number of older ones. -/
abbrev Trace := List Commit

structure Entry extends Commit where
  id : CommitId

namespace Trace

def commit? : Trace → CommitId → Option Commit
  | [], _ => none
  | commit :: older, id => if id = older.length then some commit else commit? older id

def state (trace : Trace) (id : CommitId) : State := ((trace.commit? id).map (·.state)).getD {}

/-- The commits that lead to `head` by first parents, oldest first. -/
def log : Trace → (head : CommitId) → List Entry
  | [], _ => []
  | commit :: older, head =>
    if head = older.length then log older commit.parent ++ [⟨commit, head⟩] else log older head

/-- The commits that any of `heads` includes, by descent or by merge, newest first. -/
def reach : Trace → (heads : List CommitId) → List CommitId
  | [], _ => []
  | commit :: older, heads =>
    if older.length ∈ heads then older.length :: reach older (commit.parents ++ heads) else reach older heads

/-- Every effect that has been performed, in any branch, in order. -/
def effects (trace : Trace) : List Intent := effectsOf (trace.reverse.map (·.toStep))

/-- Record steps one after another on top of `head`. Gives the trace and the new head. -/
def extend (trace : Trace) (head : CommitId) (author : Option Author) : List Step → Trace × CommitId
  | [] => (trace, head)
  | step :: later => extend (⟨step, head, author⟩ :: trace) trace.length author later

end Trace

/-- The commits of one task. Others may lie between them in the log. -/
structure Record where
  start : Entry
  entries : List Entry

def records : List Entry → List Record
  | [] => []
  | entry :: later =>
    if entry.event = .start then
      ⟨entry, later.filter fun each => each.author.any (·.start == entry.id)⟩ :: records later
    else records later

def Event.isFailure : Event → Bool
  | .finish (.error _) => true
  | _ => false

namespace Record

def last (record : Record) : Entry := record.entries.getLast?.getD record.start

def isFinished (record : Record) : Bool := record.last.event matches .finish _

/-- The code that made the latest commit. -/
def code (record : Record) : Program := (record.last.author.map (·.code)).getD (.done (.error .failed))

def events (record : Record) : List Event := record.entries.map (·.event)

/-- A task that failed is resumed from just before the failure, so it does not meet that again. -/
def forResume (record : Record) : Record :=
  { record with entries := record.entries.filter (!·.event.isFailure) }

/-- A replay does meet a failure, if the record ends with it. -/
def forReplay (record : Record) : Record :=
  { record with
    entries := record.entries.dropLast.filter (!·.event.isFailure) ++ record.entries.getLast?.toList }

end Record

/-- The task to resume: the last one, unless it succeeded before `head`; else the latest with no result. -/
def unfinished (log : List Entry) (head : CommitId) : Option Record :=
  match (records log).reverse with
  | [] => none
  | record :: earlier =>
    if !record.isFinished || record.last.event.isFailure || record.last.id == head then some record
    else earlier.find? (!·.isFinished)

end Shepherd
