import Shepherd.Spec.State

/-! Effects, tasks as programs over them, and the handlers that intercept them. -/

namespace Shepherd

/-- A shell command. The laws hold whatever commands do, since that is up to the `Oracle`. -/
inductive Command where
  | setLine (path line value : Nat)
  | copyVariable (path line name : Nat)
  | remove (path : Nat)
  | print (path : Nat)
  | assign (name value : Nat)
  deriving DecidableEq

inductive Error where
  | denied
  | missing
  | failed
  deriving DecidableEq

/-- What an effect or a task comes to. A `call` is a model's wish to run a command. -/
inductive Outcome where
  | value (text : Text)
  | call (command : Command)
  | error (error : Error)
  deriving DecidableEq

inductive Message where
  | system
  | prompt (text : Text)
  | heard (outcome : Outcome)
  deriving DecidableEq

inductive Tier where
  | pure
  | compensable
  | irreversible
  deriving DecidableEq

inductive Intent where
  | shell (command : Command)
  | read (path : Path)
  | write (path : Path) (text : Text)
  | ask (request : List Message)
  | tool (tier : Tier) (argument : Nat)
  deriving DecidableEq

/-- A task: it has its result, or asks for an effect and goes on in any way from the outcome. -/
inductive Program where
  | done (result : Outcome)
  | perform (intent : Intent) (next : Outcome → Program)

/--
The sandbox, the model and the tools together. An answer may depend on every effect performed before, in any
branch, so asking twice need not give the same.
-/
abbrev Oracle := (past : List Intent) → State → Intent → State × Outcome

/-- The oracle as it is once these effects have been performed. -/
def Oracle.after (oracle : Oracle) (effects : List Intent) : Oracle := fun past => oracle (effects ++ past)

inductive Verdict where
  | deny
  | rewrite (intent : Intent)
  | answer (outcome : Outcome)
  deriving DecidableEq

/-- An interceptor. With `none` it lets the intent pass. -/
abbrev Handler := Intent → Option Verdict

/-- Handlers are asked outermost first, and see earlier rewrites. A denial or an answer ends the round. -/
def consult : List Handler → Intent → List Verdict
  | [], _ => []
  | handler :: inner, intent =>
    match handler intent with
    | none => consult inner intent
    | some (.rewrite other) => .rewrite other :: consult inner other
    | some verdict => [verdict]

/-- `performed` is the effect that really happened, if any did. -/
structure Settled where
  outcome : Outcome
  state : State
  performed : Option Intent

/-- Bring about the outcome of an intent, under the verdicts on it. -/
def settle (oracle : Oracle) (state : State) (intent : Intent) : List Verdict → Settled
  | [] => ⟨(oracle [] state intent).2, (oracle [] state intent).1, some intent⟩
  | .deny :: _ => ⟨.error .denied, state, none⟩
  | .answer outcome :: _ => ⟨outcome, state, none⟩
  | .rewrite other :: later => settle oracle state other later

/-- The agent loop, with so many turns left: ask the model, run what it calls, and tell it the outcome. -/
def agent : (turns : Nat) → (talk : List Message) → Program
  | 0, _ => .done (.error .failed)
  | turns + 1, talk =>
    .perform (.ask talk) fun
      | .call command =>
        .perform (.shell command) fun output => agent turns (talk ++ [.heard (.call command), .heard output])
      | reply => .done reply

end Shepherd
