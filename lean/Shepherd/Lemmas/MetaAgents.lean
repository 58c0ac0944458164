import Shepherd.Laws.History
import Shepherd.Spec.MetaAgents

/-! A meta-agent reaches only the scopes that it has handles for. -/

namespace Shepherd.Meta

variable {env : Env} {store : Store} {agent : Agent} {count number : Nat}

theorem length_step {op} : store.scopes.length ≤ (store.step env op).2.scopes.length := by
  grind [Store.step, Store.apply]

theorem view_steps (valid : store.Valid) (known : number < store.scopes.length) (foreign : number ∉ agent.scopes) :
    (agent.steps env store count).1.view number = store.view number := by
  induction count generalizing store agent with
  | zero => rfl
  | succ count ih =>
    simp only [Agent.steps, Agent.step]
    split
    · exact ih valid known foreign
    · split
      · next own action found _ =>
        have other : own ≠ number := fun same => foreign (same ▸ List.mem_of_getElem? found)
        refine (ih (Store.valid_step valid) (Nat.lt_of_lt_of_le known length_step) ?_).trans
          (scopes_are_isolated (ops := [⟨own, action⟩]) valid known (by simpa using other))
        simp [foreign]
        omega
      · exact ih valid known foreign

theorem valid_fork {past : Store} (old : past.Valid) (valid : store.Valid) (grown : past.trace <:+ store.trace) :
    (agent.fork past store).1.Valid := by
  refine ⟨fun scope mem => ?_, valid.parents⟩
  rcases List.mem_append.mp mem with mem | mem
  · exact valid.heads scope mem
  · obtain ⟨_, _, found⟩ := List.mem_filterMap.mp mem
    exact Nat.lt_of_lt_of_le (old.heads scope (List.mem_of_getElem? found)) grown.length_le

theorem views_fork {past : Store} {numbers : List Nat} (old : past.Valid) (grown : past.trace <:+ store.trace)
    (known : ∀ number ∈ numbers, number < past.scopes.length) :
    let copies := numbers.filterMap (past.scopes[·]?)
    (List.range' store.scopes.length copies.length).map { store with scopes := store.scopes ++ copies }.view =
      numbers.map past.view := by
  induction numbers generalizing store with
  | nil => rfl
  | cons number later ih =>
    have lt := known number (by simp)
    have head := old.heads _ (List.getElem_mem lt)
    have rest := ih (store := { store with scopes := store.scopes ++ [past.scopes[number]] }) grown (by grind)
    simp only [List.length_append, List.length_singleton, List.append_assoc, List.singleton_append] at rest
    simp only [List.filterMap_cons, List.getElem?_eq_getElem lt, List.length_cons, List.range'_succ, List.map_cons, rest]
    simp [Store.view, lt, Trace.state_of_suffix grown head, Trace.log_of_suffix grown head]

end Shepherd.Meta
