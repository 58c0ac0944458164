import Shepherd.Lemmas.MetaAgents

/-! Law 12: forking a meta-agent. -/

namespace Shepherd

open Meta

/--
Law 12. Fork a meta-agent at any point, however much has happened since. The fork has the same work left, and behind
each handle a scope with the state and log that the original's had at that point. Whatever it then does, it changes no
scope that existed before it.
-/
theorem forked_meta_agent_is_isolated {env : Env} {past : Store} {agent : Agent} (since : List Op)
    (valid : past.Valid) (known : ∀ number ∈ agent.scopes, number < past.scopes.length) :
    let store := past.after env since
    let forked := (agent.fork past store).1
    let copy := (agent.fork past store).2
    copy.plan = agent.plan ∧ copy.scopes.map forked.view = agent.scopes.map past.view ∧
    ∀ count, ∀ number < store.scopes.length, (copy.steps env forked count).1.view number = store.view number := by
  refine ⟨rfl, views_fork valid Store.suffix_after known, fun count number old => ?_⟩
  refine (view_steps (valid_fork valid (Store.valid_after valid) Store.suffix_after) ?_ ?_).trans ?_
  · simp [Agent.fork]; omega
  · simp [Agent.fork]; omega
  · simp [Agent.fork, Store.view, List.getElem?_append_left old]

end Shepherd
