/-!
The store on disk, with the processes that write to it and collect its garbage. Each operation is one transaction, so
a sequence of them is any interleaving of the processes, and a crash may come between any two.
-/

namespace Shepherd.Storage

/-- The id of an object, such as a file's content. Equal contents are stored once. -/
abbrev Key := Nat

/-- A commit has a number, which says when it was made, and the objects that its files need. -/
inductive Commit where
  | first
  | next (number : Nat) (objects : List Key) (parent : Commit)
  | merge (number : Nat) (objects : List Key) (parent other : Commit)
  deriving DecidableEq

def Commit.number : Commit → Nat
  | first => 0
  | next number .. | merge number .. => number

def Commit.objects : Commit → List Key
  | first => []
  | next _ objects _ | merge _ objects .. => objects

/-- The commit, and all that it includes. -/
def Commit.history : Commit → List Commit
  | first => [first]
  | next number objects parent => next number objects parent :: parent.history
  | merge number objects parent other => merge number objects parent other :: (parent.history ++ other.history)

/-- A living process. It may yet refer to the objects that it `holds`, and to the commits made `since` it began. -/
structure Writer where
  number : Nat
  since : Nat
  holds : List Key := []

/-- What an undo needs: the commit that was applied, and the objects of the directory as it was. -/
structure Apply where
  source : Commit
  objects : List Key

/-- What a running `gc` remembers: it may remove an object that is not `used`, and is older than the `horizon`. -/
structure Sweep where
  owner : Nat
  used : List Key
  horizon : Nat

structure System where
  /-- For each object on disk, the number of the newest writer that has stored it. -/
  objects : Key → Option Nat := fun _ => none
  commits : List Commit := [.first]
  /-- The head of each branch, or `none` once it is discarded. -/
  branches : List (Option Commit) := [some .first]
  applies : List Apply := []
  lastCommit : Nat := 0
  nextWriter : Nat := 0
  /-- These two are in the memory of processes, and not on the disk. -/
  writers : List Writer := []
  sweep : Option Sweep := none

inductive Write where
  | put (key : Key)
  /-- With `other`, the number of a commit, it is a merge. -/
  | commit (branch : Nat) (objects : List Key) (other : Option Nat)
  | fork (commit : Nat)
  | discard (branch : Nat)
  | apply (commit : Nat) (objects : List Key)
  | undo
  /-- `gc` removes commits in one transaction, and then objects in any number of batches. -/
  | prune
  | sweep (batch : List Key)
  | endSweep
  deriving DecidableEq

inductive Op where
  | start
  | write (writer : Nat) (write : Write)
  /-- The process ends, and says nothing to anyone. -/
  | crash (writer : Nat)
  deriving DecidableEq

namespace System

variable (system : System)

def find (number : Nat) : Option Commit := system.commits.find? (·.number = number)

def head (branch : Nat) : Option Commit := system.branches[branch]?.join

/-- The commits that a branch, an undo or a living writer needs, each with its whole history. -/
def roots : List Commit :=
  system.branches.filterMap id ++ system.applies.map (·.source) ++
    system.commits.filter fun commit => system.writers.any (·.since < commit.number)

/-- The commit to add. A writer refers only to objects that it has stored, or that a parent has. -/
def newCommit (writer : Writer) (branch : Nat) (objects : List Key) (other : Option Nat) : Option Commit := do
  let parent ← system.head branch
  match other with
  | none => if objects ⊆ writer.holds ++ parent.objects then some (.next (system.lastCommit + 1) objects parent) else none
  | some number =>
    let other ← system.find number
    if objects ⊆ writer.holds ++ parent.objects ++ other.objects then
      some (.merge (system.lastCommit + 1) objects parent other)
    else none

/-- The system after one transaction, or `none` if that is refused. -/
def write (writer : Writer) : Write → Option System
  | .put key => some { system with
      objects := fun each => if each = key then some (max writer.number ((system.objects key).getD 0))
        else system.objects each
      writers := system.writers.map fun each =>
        if each.number = writer.number then { each with holds := key :: each.holds } else each }
  | .commit branch objects other => (system.newCommit writer branch objects other).map fun commit => { system with
      commits := commit :: system.commits, branches := system.branches.set branch commit
      lastCommit := system.lastCommit + 1 }
  | .fork number => (system.find number).map fun commit => { system with branches := system.branches ++ [some commit] }
  | .discard branch => (system.head branch).map fun _ => { system with branches := system.branches.set branch none }
  | .apply number objects => (system.find number).bind fun source =>
    if objects ⊆ writer.holds then some { system with applies := ⟨source, objects⟩ :: system.applies } else none
  | .undo => if system.applies.isEmpty then none else some { system with applies := system.applies.tail }
  | .prune =>
    let commits := system.commits.filter (· ∈ system.roots.flatMap (·.history))
    let used := commits.flatMap (·.objects) ++ system.applies.flatMap (·.objects)
    let horizon := (system.writers.map (·.number)).foldr min system.nextWriter
    if system.sweep.isSome then none else some { system with commits, sweep := some ⟨writer.number, used, horizon⟩ }
  | .sweep batch => system.sweep.map fun sweep => { system with
      objects := fun key => (system.objects key).filter fun newest =>
        key ∉ batch || key ∈ sweep.used || sweep.horizon ≤ newest }
  | .endSweep => some { system with sweep := none }

def step : Op → Option System
  | .start => some { system with
      writers := ⟨system.nextWriter, system.lastCommit, []⟩ :: system.writers, nextWriter := system.nextWriter + 1 }
  | .write number write => (system.writers.find? (·.number = number)).bind (system.write · write)
  | .crash number => some { system with
      writers := system.writers.filter (·.number ≠ number), sweep := system.sweep.filter (·.owner ≠ number) }

def after (ops : List Op) : System := ops.foldl (fun system op => (system.step op).getD system) system

/-! The terms of the laws. -/

def Has (key : Key) : Prop := (system.objects key).isSome

/-- The commit is in the store with its whole history, and every object of those. -/
def Holds (commit : Commit) : Prop := ∀ each ∈ commit.history, each ∈ system.commits ∧ ∀ key ∈ each.objects, system.Has key

/-- Nothing on the disk refers to anything that is missing. -/
def Valid : Prop :=
  (∀ commit ∈ system.commits ++ system.roots, system.Holds commit) ∧
  ∀ apply ∈ system.applies, ∀ key ∈ apply.objects, system.Has key

end System

def Write.isGc : Write → Bool
  | .prune | .sweep _ | .endSweep => true
  | _ => false

end Shepherd.Storage
