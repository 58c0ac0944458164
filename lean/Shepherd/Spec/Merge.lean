import Shepherd.Spec.Trace

/-! The three-way merge of trees, and the choice of the tree to merge against. -/

namespace Shepherd

/-- Merges the lines of a file that both sides changed, or gives `none` for a conflict. -/
abbrev LineMerge := (base ours theirs : Text) → Option Text

/-- One path, where a missing file is `none`. The outer `none` is a conflict. -/
def mergeFile (lines : LineMerge) (base ours theirs : Option Text) : Option (Option Text) :=
  if theirs = base ∨ theirs = ours then some ours
  else if ours = base then some theirs
  else match ours, theirs with
    | some ours, some theirs => (lines (base.getD []) ours theirs).map some
    | _, _ => none

def pathsOf (trees : List Tree) : List Path := (trees.flatMap Map.keys).eraseDups

/-- The merged tree, or the paths that conflict. -/
def mergeTrees (lines : LineMerge) (base ours theirs : Tree) : Except (List Path) Tree :=
  let paths := pathsOf [base, ours, theirs]
  let merged path := mergeFile lines (base.find path) (ours.find path) (theirs.find path)
  match paths.filter fun path => (merged path).isNone with
  | [] => .ok (Map.build paths fun path => (merged path).join)
  | conflicts => .error conflicts

def changedPaths (old new : Tree) : List Path :=
  (pathsOf [old, new]).filter fun path => old.find path != new.find path

/-- The commits that both sides include, less those that another of them includes. Newest first. -/
def meetingPoints (trace : Trace) (ours theirs : List CommitId) : List CommitId :=
  let common := (trace.reach theirs).filter (· ∈ trace.reach ours)
  common.filter fun id => common.all fun other => other = id || id ∉ trace.reach [other]

/--
The tree to merge against, given the meeting points, oldest first. Where histories cross there are several,
and it is their own merge. It is `none` if that conflicts, which the model does not cover.
-/
def baseTree (lines : LineMerge) (trace : Trace) : (depth : Nat) → List CommitId → Option Tree
  | _, [id] => some (trace.state id).files
  | depth + 1, id :: newer => do
    let ours ← baseTree lines trace depth newer
    let base ← baseTree lines trace depth (meetingPoints trace newer [id]).reverse
    (mergeTrees lines base ours (trace.state id).files).toOption
  | _, _ => none

end Shepherd
