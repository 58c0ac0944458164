import Shepherd.Spec.World

/-! One concrete environment. The comparison gives the runtime the same, and the examples use it too. -/

namespace Shepherd.Sample

/-- A command's outcome is its exit code, then what it printed. -/
def shell (state : State) (command : Command) : State × Outcome :=
  let withFile (path : Path) (use : Text → State × Text) : State × Outcome :=
    match state.files.find path with
    | none => (state, .value [1])
    | some text => ((use text).1, .value (0 :: (use text).2))
  let setLine (path line value : Nat) :=
    withFile path fun text => ({ state with files := state.files.put path (text.set line value) }, [])
  match command with
  | .setLine path line value => setLine path line value
  | .copyVariable path line name => setLine path line ((state.shell.find name).getD 0)
  | .remove path => withFile path fun _ => ({ state with files := state.files.remove path }, [])
  | .print path => withFile path fun text => (state, text)
  | .assign name value => ({ state with shell := state.shell.put name value }, .value [0])

/-- The model and the tools count their calls, so a call that is repeated or left out changes later answers. -/
def oracle : Oracle := fun past state intent =>
  let calls := past.countP fun each => each matches .ask _ | .tool _ _
  match intent with
  | .shell command => shell state command
  | .read path => (state, ((state.files.find path).map .value).getD (.error .missing))
  | .write path text => ({ state with files := state.files.put path text }, .value [])
  | .tool _ argument => (state, if argument % 7 = 6 then .error .failed else .value [calls, argument])
  | .ask request =>
    if request.head? != some .system || request.length > 4 || calls % 5 = 4 then (state, .value [calls])
    else if calls % 2 = 0 then (state, .call (.setLine (calls % 4) (calls % 3) calls))
    else (state, .call (.print (calls % 3)))

/-- Line by line, for files whose lines change in place and lie too far apart to clash with each other. -/
def lines : LineMerge
  | [], [], [] => some []
  | base :: bases, our :: ours, their :: theirs =>
    if their = base ∨ their = our then (lines bases ours theirs).map (our :: ·)
    else if our = base then (lines bases ours theirs).map (their :: ·)
    else none
  | _, _, _ => none

def env : Env := { oracle, lines }

end Shepherd.Sample
