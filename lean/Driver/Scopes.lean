import Driver.Script
import Lean.Data.Json

/-! Playing operations on scopes, and saying what each of them did. -/

namespace Shepherd.Driver

open Lean (FromJson ToJson Json toJson fromJson?)

/-- A commit, named so that the name means something in any trace. Numbers wrap around. -/
inductive Ref where
  | back (scope : Int) (steps : Nat)
  | any (id : Int)

inductive Verb where
  | emit (intent : Intent)
  | run (task : Script)
  | resume (task : Option Script)
  | replay (task : Option Script)
  | fork (ref : Ref)
  | merge (ref : Ref)
  | revert (ref : Ref)
  | discard
  | intercept (rule : Rule)
  | watch

structure Move where
  scope : Int
  verb : Verb

structure Case where
  files : Tree
  moves : List Move

deriving instance FromJson, ToJson for Command, Error, Outcome, Message, Tier, Intent, Verdict
deriving instance FromJson for Deed, Line, Script, Rule, Ref, Verb, Move, Case
deriving instance ToJson for Event, Answer, Watcher

def scopeNumber (world : World) (scope : Int) : Nat := (scope % world.scopes.length).toNat

def Ref.resolve (world : World) : Ref → CommitId
  | .any id => (id % world.trace.length).toNat
  | .back scope steps =>
    let head := (world.scopes[scopeNumber world scope]?.map (·.head)).getD 0
    let ids := (world.trace.log head).reverse.map (·.id)
    ids[steps % ids.length]?.getD 0

def Verb.action (world : World) : Verb → Action
  | .emit intent => .emit intent
  | .run task => .run task.program
  | .resume task => .resume (task.map (·.program))
  | .replay task => .replay (task.map (·.program))
  | .fork ref => .fork (ref.resolve world)
  | .merge ref => .merge (ref.resolve world)
  | .revert ref => .revert (ref.resolve world)
  | .discard => .discard
  | .intercept rule => .intercept rule.handler
  | .watch => .watch

def commitJson (commit : Commit) : Json :=
  Json.mkObj [
    ("event", toJson commit.event), ("parents", toJson commit.parents), ("performed", toJson commit.performed),
    ("files", toJson commit.state.files), ("shell", toJson commit.state.shell)]

def scopeJson (world : World) (scope : Scope) : Json :=
  Json.mkObj [("log", toJson ((world.trace.log scope.head).map (·.id))), ("live", toJson scope.live)]

def play (case : Case) : Json := Id.run do
  let mut world : World := { toStore := .init case.files }
  let mut moves := #[]
  for move in case.moves do
    let op : Op := ⟨scopeNumber world move.scope, move.verb.action world⟩
    let commit := match op.action with
      | .fork id | .merge id | .revert id => some id
      | _ => none
    let (answer, next) := world.step Sample.env op
    world := next
    moves := moves.push <| Json.mkObj [
      ("scope", toJson op.scope), ("commit", toJson commit), ("answer", toJson answer),
      ("scopes", toJson (world.scopes.map (scopeJson world))), ("commits", toJson world.trace.length),
      ("compensated", toJson world.compensated)]
  return Json.mkObj [
    ("moves", toJson moves), ("commits", toJson (world.trace.reverse.map commitJson)),
    ("watchers", toJson world.watchers)]

end Shepherd.Driver
