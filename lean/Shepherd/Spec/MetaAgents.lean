import Shepherd.Spec.World

/-! Meta-agents: tasks that fork, run, merge and discard other scopes, and forks of those tasks. -/

namespace Shepherd.Meta

/-- A meta-agent knows a scope by a handle: 0 for its own, and then its forks in the order of their making. -/
inductive Request where
  | fork (handle : Nat)
  | emit (handle : Nat) (intent : Intent)
  | run (handle : Nat) (task : Program)
  | merge (handle source : Nat)
  | discard (handle : Nat)

inductive Plan where
  | done (result : Text)
  | request (request : Request) (next : Answer → Plan)

/-- A meta-agent at work: what it has left to do, and the number of the scope behind each handle. -/
structure Agent where
  plan : Plan
  scopes : List Nat

def Request.handle : Request → Nat
  | .fork handle | .emit handle _ | .run handle _ | .merge handle _ | .discard handle => handle

namespace Agent

def scope? (agent : Agent) (store : Store) (handle : Nat) : Option Scope :=
  agent.scopes[handle]?.bind (store.scopes[·]?)

def action (agent : Agent) (store : Store) : Request → Option Action
  | .fork handle => (agent.scope? store handle).map (.fork ·.head)
  | .emit _ intent => some (.emit intent)
  | .run _ task => some (.run task)
  | .merge _ source => (agent.scope? store source).map (.merge ·.head)
  | .discard _ => some .discard

/-- Make the next request. A scope that this makes gets the next handle. -/
def step (env : Env) (store : Store) (agent : Agent) : Store × Agent :=
  match agent.plan with
  | .done _ => (store, agent)
  | .request request next =>
    match agent.scopes[request.handle]?, agent.action store request with
    | some number, some action =>
      let (answer, after) := store.step env ⟨number, action⟩
      let made := List.range' store.scopes.length (after.scopes.length - store.scopes.length)
      (after, ⟨next answer, agent.scopes ++ made⟩)
    | _, _ => (store, { agent with plan := next .refused })

def steps (env : Env) (store : Store) (agent : Agent) : Nat → Store × Agent
  | 0 => (store, agent)
  | count + 1 => steps env (agent.step env store).1 (agent.step env store).2 count

/--
Fork the meta-agent as it stood when the store was `past`. Its record says where each of its scopes was then, and the
fork gets a new scope at each of those places.
-/
def fork (agent : Agent) (past store : Store) : Store × Agent :=
  let copies := agent.scopes.filterMap (past.scopes[·]?)
  ({ store with scopes := store.scopes ++ copies }, { agent with scopes := List.range' store.scopes.length copies.length })

end Agent

end Shepherd.Meta
