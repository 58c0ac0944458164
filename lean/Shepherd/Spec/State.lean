/-! Files and the shell. Paths, variable names and lines are numbers, which the comparison spells out. -/

namespace Shepherd

abbrev Path := Nat

/-- The lines of a file, or any other value that a task handles. -/
abbrev Text := List Nat

/-- A finite map. The first entry for a key counts. -/
abbrev Map (α : Type) := List (Nat × α)

namespace Map

variable {α : Type}

def find (m : Map α) (key : Nat) : Option α := List.lookup key m

def keys (m : Map α) : List Nat := m.map (·.1)

def remove (m : Map α) (key : Nat) : Map α := m.filter (·.1 != key)

def put (m : Map α) (key : Nat) (value : α) : Map α := (key, value) :: m.remove key

/-- The map that holds what `value` gives for each of `keys`. -/
def build (keys : List Nat) (value : Nat → Option α) : Map α :=
  keys.filterMap fun key => (value key).map (key, ·)

end Map

abbrev Tree := Map Text

/-- Two trees hold the same files, in whatever order they list them. -/
def SameFiles (one other : Tree) : Prop := ∀ path, one.find path = other.find path

/-- Everything that one effect leaves for the next. -/
structure State where
  files : Tree := []
  shell : Map Nat := []
  deriving DecidableEq, Inhabited

end Shepherd
