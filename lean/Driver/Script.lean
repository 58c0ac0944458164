import Shepherd.Spec.Sample

/-! Tasks and handlers as data, so that the harness can generate them. `difftest/programs.py` is the twin. -/

namespace Shepherd.Driver

inductive Deed where
  /-- With `salted`, the intent depends on earlier outcomes. With `caught`, an error does not end the task. -/
  | perform (intent : Intent) (salted caught : Bool)
  | fail
  | stop

/-- With a `parity`, the deed is done only if the task's memory has it. -/
structure Line where
  parity : Option Nat
  deed : Deed

inductive Script where
  | body (lines : List Line)
  | agent

def salt (memory : Nat) : Intent → Intent
  | .shell (.setLine path line value) => .shell (.setLine path line (value + memory))
  | .write path text => .write path (text.map (· + memory))
  | .tool tier argument => .tool tier (argument + memory)
  | .ask _ => .ask [.prompt [memory]]
  | other => other

def remember (memory : Nat) : Outcome → Nat
  | .value text => (3 * memory + text.sum + 1) % 11
  | _ => (memory + 5) % 11

def body (memory : Nat) : List Line → Program
  | [] => .done (.value [memory])
  | line :: later =>
    if line.parity.any (· != memory % 2) then body memory later
    else match line.deed with
      | .fail => .done (.error .failed)
      | .stop => .done (.value [memory])
      | .perform intent salted caught =>
        .perform (if salted then salt memory intent else intent) fun outcome =>
          if outcome matches .error _ && !caught then .done outcome else body (remember memory outcome) later

def Script.program : Script → Program
  | .body lines => Driver.body 0 lines
  | .agent => Shepherd.agent 100 [.system, .prompt []]

/-- A handler that gives its verdict on intents of one kind, and with a `parity` only on half of those. -/
structure Rule where
  kind : String
  parity : Option Nat
  verdict : Verdict

def kindAndKey : Intent → String × Nat
  | .shell (.setLine key ..) | .shell (.copyVariable key ..) | .shell (.remove key) | .shell (.print key)
  | .shell (.assign key _) => ("shell", key)
  | .read path => ("read", path)
  | .write path _ => ("write", path)
  | .ask request => ("ask", request.length / 2)
  | .tool .pure argument => ("pure", argument)
  | .tool .compensable argument => ("compensable", argument)
  | .tool .irreversible argument => ("irreversible", argument)

def Rule.handler (rule : Rule) : Handler := fun intent =>
  let (kind, key) := kindAndKey intent
  if kind = rule.kind && rule.parity.all (· == key % 2) then some rule.verdict else none

end Shepherd.Driver
