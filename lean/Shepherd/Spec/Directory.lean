import Shepherd.Spec.Merge

/-! The user's directory beside the branches, with `sync`, `apply` and its undoing. -/

namespace Shepherd.Directory

/-- A file's lines, or `none` if it is absent. -/
abbrev File := Option Text

/-- A point in the history of a branch, or of the directory if it is `inDirectory`. `time` tells equal ones apart. -/
inductive Version where
  | first (files : Tree)
  | edit (time : Nat) (inDirectory : Bool) (parent : Version) (files : Tree)
  /-- A merge, sync or apply. At the `rewritten` paths it merged lines, or took reverted work back. -/
  | join (time : Nat) (inDirectory : Bool) (parent source : Version) (files : Tree) (rewritten : List Path)
  deriving DecidableEq

namespace Version

def files : Version → Tree
  | first files | edit _ _ _ files | join _ _ _ _ files _ => files

def file (version : Version) (path : Path) : File := version.files.find path

def inDirectory : Version → Bool
  | first _ => true
  | edit _ inDirectory .. | join _ inDirectory .. => inDirectory

def parent : Version → Version
  | first files => first files
  | edit _ _ parent _ | join _ _ parent .. => parent

def source : Version → Version
  | join _ _ _ source .. => source
  | other => other.parent

end Version

/-- An apply is a join in the directory's history. It is `replacedBy` the one that took it back after a revert. -/
structure Apply where
  branch : Nat
  version : Version
  undoneBy : Option Version := none
  replacedBy : Option Version := none
  deriving DecidableEq

def Apply.written (apply : Apply) : List Path := changedPaths apply.version.parent.files apply.version.files

/-- `versions` and `applies` have the newest first. -/
structure Desk where
  directory : Version
  branches : List Version
  versions : List Version
  applies : List Apply := []

inductive Op where
  /-- The user writes or removes a file. -/
  | edit (path : Path) (file : File)
  /-- A new branch of the directory as it is. -/
  | new
  | change (branch : Nat) (path : Path) (file : File)
  /-- These two name a version by its place in `versions`. -/
  | fork (place : Nat)
  | revert (branch place : Nat)
  | merge (branch source : Nat)
  | sync (branch : Nat)
  | apply (branch : Nat)
  | undo (branch : Nat)

inductive Answer where
  | done
  | conflict (paths : List Path)
  | refused
  /-- The base would itself need a merge of lines. -/
  | notModelled
  deriving DecidableEq

def withFile (files : Tree) (path : Path) : File → Tree
  | none => files.remove path
  | some text => files.put path text

def noLines : LineMerge := fun _ _ _ => none

/-- The versions that these `heads` include, newest first. -/
def reach (inputs : Version → List Version) : (versions heads : List Version) → List Version
  | [], _ => []
  | version :: older, heads =>
    if version ∈ heads then version :: reach inputs older (inputs version ++ heads) else reach inputs older heads

/-- Where histories cross there are several merge bases, given oldest first, and the base is their own merge. -/
def mergeBases (shared : List Version → List Version → Option Tree) : List Version → Option Tree
  | [] => none
  | [only] => some only.files
  | oldest :: newer => do (mergeTrees noLines (← shared newer [oldest]) (← mergeBases shared newer) oldest.files).toOption

/-- The three-way merge, except that `settle` decides the `special` paths. Gives the paths that conflict, if any do. -/
def join (lines : LineMerge) (time : Nat) (ours theirs : Version) (inDirectory : Bool) (base : Tree)
    (special : List Path) (settle : Path → Option File) : Except (List Path) Version :=
  let plain lines path := mergeFile lines (base.find path) (ours.file path) (theirs.file path)
  let merged path := if path ∈ special then settle path else plain lines path
  let paths := (special ++ pathsOf [base, ours.files, theirs.files]).eraseDups
  match paths.filter fun path => (merged path).isNone with
  | [] => .ok <| .join time inDirectory ours theirs (Map.build paths fun path => (merged path).join)
      (special ++ paths.filter fun path => (plain noLines path).isNone)
  | conflicts => .error conflicts

/-- How to take reverted applies back out of the directory. It concerns only the paths that they had `written`. -/
structure TakeBack where
  written : List Path
  /-- The tree that the directory last got. -/
  start : Tree
  /-- Each step changes that into its first tree, and then goes on from its second. -/
  steps : List (Tree × Tree)

/-- The base to merge against afterwards, and the directory's file without the reverted work. -/
def TakeBack.of (back : TakeBack) (lines : LineMerge) (path : Path) (file : File) : Option (File × File) :=
  back.steps.foldlM (init := (back.start.find path, file)) fun (base, file) (stays, next) =>
    (mergeFile lines base file (stays.find path)).map (next.find path, ·)

namespace Desk

variable (lines : LineMerge) (desk : Desk)

/-- Whether the directory has had the apply's changes, and Shepherd has not taken them back. -/
def stands (apply : Apply) : Bool :=
  apply.undoneBy.isNone && !desk.applies.any fun later => apply.replacedBy = later.version && later.undoneBy.isNone

def inputs (version : Version) : List Version :=
  if desk.applies.any fun apply => apply.version = version && !desk.stands apply then [version.parent]
  else [version.parent, version.source]

def history (heads : List Version) : List Version := reach desk.inputs desk.versions heads

/-- A branch's history without what came to it through the directory. -/
def ownHistory (heads : List Version) : List Version :=
  reach (fun version => if version.inDirectory then [] else desk.inputs version) desk.versions heads

/-- Whether the `other` side made the work of this apply, and has not seen it undone as the `knowing` side has. -/
def missedUndo (apply : Apply) (knowing other : List Version) : Bool :=
  apply.undoneBy.any (fun undo => undo ∈ desk.history knowing && undo ∉ desk.history other) &&
    apply.version.source ∈ desk.ownHistory other && apply.version.source ∉ desk.history knowing

/-- The tree that two sides share. Work whose undoing its branch has not seen is no part of that. -/
def shared : (depth : Nat) → (left right : List Version) → Option Tree
  | 0, _, _ => none
  | depth + 1, left, right => do
    let common := (desk.history left).filter (· ∈ desk.history right)
    let older := desk.history ((common.filter fun each => each.parent ≠ each).flatMap desk.inputs)
    let merged ← mergeBases (shared depth) (common.filter (· ∉ older)).reverse
    let missed := desk.applies.filter fun apply =>
      apply.version ∈ common && (desk.missedUndo apply left right || desk.missedUndo apply right left)
    missed.foldlM (init := merged) fun files apply =>
      (mergeTrees noLines apply.version.files files apply.version.parent.files).toOption

def base (one other : Version) : Option Tree := desk.shared desk.versions.length [one] [other]

/-- The standing applies of work that the branch has since gone back on. -/
def reverted (branch : Nat) (head : Version) : List Apply :=
  desk.applies.filter fun apply =>
    apply.branch = branch && desk.stands apply && apply.version.source ∉ desk.history [head]

/-- The desk as though these applies had been taken back. -/
def without (applies : List Apply) : Desk :=
  { desk with applies := desk.applies.map fun each => if each ∈ applies then { each with replacedBy := each.version } else each }

/--
The base for merging the head with the directory, and how to take the branch's reverted applies back first. What stays
of an apply is what the directory had before it, and what the head still has. A path that they did not write is `spared`,
since the user had made that change already.
-/
def plan (branch : Nat) (head : Version) : Option (Tree × TakeBack) := do
  let reverted := desk.reverted branch head
  let whole ← desk.base desk.directory head
  let apart ← (desk.without reverted).base desk.directory head
  let stays ← reverted.mapM fun apply =>
    desk.shared desk.versions.length [head, apply.version.parent] [apply.version.source]
  let got := reverted.map (·.version.source.files)
  let written := reverted.flatMap (·.written)
  let spared := ((got.zip stays).flatMap fun (got, stays) => changedPaths got stays).filter (· ∉ written)
  let base := Map.build (pathsOf [whole, apart]) fun path => (if path ∈ spared then apart else whole).find path
  -- Where one step ends at the tree that the next starts from, the two are one merge.
  let steps := (stays.zip (got ++ [base]).tail).filter fun (stays, next) => (changedPaths stays next).any (· ∉ spared)
  some (base, { written, start := got.headD base, steps })

def setDirectory (version : Version) : Desk := { desk with directory := version, versions := version :: desk.versions }

def setBranch (branch : Nat) (version : Version) : Desk :=
  { desk with branches := desk.branches.set branch version, versions := version :: desk.versions }

def editDirectory (files : Tree) : Desk := desk.setDirectory (.edit desk.versions.length true desk.directory files)

/-- An import: a new point in the directory's history, at which a branch can see it. -/
def look : Desk := desk.editDirectory desk.directory.files

def merge (branch : Nat) (head source : Version) : Answer × Desk :=
  if source ∈ desk.ownHistory [head] then (.done, desk)
  else match desk.base head source with
    | none => (.notModelled, desk)
    | some base =>
      match join lines desk.versions.length head source false base [] fun _ => none with
      | .error paths => (.conflict paths, desk)
      | .ok merged => (.done, desk.setBranch branch merged)

def sync (branch : Nat) (head : Version) : Answer × Desk :=
  match desk.plan branch head with
  | none => (.notModelled, desk)
  | some (base, back) =>
    let theirs path := back.of lines path (desk.directory.file path)
    let settle path := (theirs path).bind fun (base, file) => mergeFile lines base (head.file path) file
    let isNew path := if path ∈ back.written then (theirs path).all fun (base, file) => base ≠ file
      else base.find path ≠ desk.directory.file path
    match join lines desk.versions.length head desk.directory false base back.written settle with
    | .error paths => (.conflict paths, desk)
    | .ok merged =>
      (.done, if (back.written ++ pathsOf [base, desk.directory.files]).any isNew then desk.setBranch branch merged else desk)

def apply (branch : Nat) (head : Version) : Answer × Desk :=
  match desk.plan branch head with
  | none => (.notModelled, desk)
  | some (base, back) =>
    let settle path := (back.of lines path (desk.directory.file path)).bind fun (base, file) =>
      mergeFile lines base file (head.file path)
    match join lines desk.versions.length desk.directory head true base back.written settle with
    | .error paths => (.conflict paths, desk)
    | .ok version =>
      let reverted := desk.reverted branch head
      let earlier := desk.applies.map fun each => if each ∈ reverted then { each with replacedBy := version } else each
      let made : Apply := { branch, version }
      if made.written = [] ∧ reverted = [] ∧ head ∈ desk.history [desk.directory] then (.done, desk)
      else (.done, { desk.setDirectory version with applies := made :: earlier })

/-- Take back the branch's latest apply that wrote anything, and with it the later ones, which wrote nothing. -/
def undo (branch : Nat) : Answer × Desk :=
  let own := desk.applies.filter fun apply => apply.branch = branch && desk.stands apply
  match own.find? (·.written ≠ []) with
  | none => (.refused, desk)
  | some last =>
    match mergeTrees lines last.version.files desk.directory.files last.version.parent.files with
    | .error paths => (.conflict paths, desk)
    | .ok files =>
      let undone := last :: own.takeWhile (· ≠ last)
      let after := desk.editDirectory files
      (.done, { after with
        applies := desk.applies.map fun each => if each ∈ undone then { each with undoneBy := after.directory } else each })

def step (op : Op) : Answer × Desk :=
  let given (found : Option Version) (use : Version → Answer × Desk) := (found.map use).getD (.refused, desk)
  match op with
  | .edit path file => (.done, desk.editDirectory (withFile desk.directory.files path file))
  | .new => (.done, { desk.look with branches := desk.branches ++ [desk.look.directory] })
  | .change branch path file => given desk.branches[branch]? fun head =>
    (.done, desk.setBranch branch (.edit desk.versions.length false head (withFile head.files path file)))
  | .fork place => given desk.versions[place]? fun version => (.done, { desk with branches := desk.branches ++ [version] })
  | .revert branch place => given desk.versions[place]? fun version =>
    (.done, { desk with branches := desk.branches.set branch version })
  | .merge branch source => given desk.branches[branch]? fun head => given desk.branches[source]? (desk.merge lines branch head)
  | .sync branch => given desk.branches[branch]? (desk.look.sync lines branch)
  | .apply branch => given desk.branches[branch]? (desk.apply lines branch)
  | .undo branch => desk.undo lines branch

def after (ops : List Op) : Desk := ops.foldl (fun desk op => (desk.step lines op).2) desk

/-- One branch, on the first import of the directory. -/
def init (files : Tree) : Desk := { directory := .first files, branches := [.first files], versions := [.first files] }

end Desk

/-! The terms of the law. -/

/-- Some version that this one includes has the file at this path. -/
def Version.Saw (path : Path) (file : File) : Version → Prop
  | .first files => files.find path = file
  | .edit _ _ parent files => files.find path = file ∨ parent.Saw path file
  | .join _ _ parent source files _ => files.find path = file ∨ parent.Saw path file ∨ source.Saw path file

/--
In this version's history, someone had exactly this file in front of them and changed it, and it has not come back since.
Merely being merged with another history does not count.
-/
def Version.Replaced (path : Path) (file : File) : Version → Prop
  | .first _ => False
  | .edit _ _ parent files => files.find path ≠ file ∧ (parent.file path = file ∨ parent.Replaced path file)
  | .join _ _ parent source files rewritten => files.find path ≠ file ∧
    (path ∈ rewritten ∧ (parent.file path = file ∨ source.file path = file) ∨
      parent.Replaced path file ∨ source.Replaced path file)

/-- The second file is the first, or that with the changes of others merged in line by line. -/
inductive MergedInto (lines : LineMerge) (mine : File) : File → Prop where
  | same : MergedInto lines mine mine
  | merged {base ours theirs result} :
    MergedInto lines mine (some ours) → lines base ours theirs = some result → MergedInto lines mine (some result)

end Shepherd.Directory
