import Lean.Data.Json
import Shepherd.Spec.Storage

/-! Playing the transactions and crashes that the runtime had, and saying what is on the disk after each group of them. -/

namespace Shepherd.Storage

open Lean (FromJson Json toJson)

structure Case where
  keys : List Key
  groups : List (List Op)

deriving instance FromJson for Write, Op, Case

def play (case : Case) : Json := Id.run do
  let mut system : System := {}
  let mut states := #[]
  for ops in case.groups do
    let isRefused := ops.head?.any fun op => (system.step op).isNone
    system := system.after ops
    states := states.push <| Json.mkObj [
      ("refused", toJson isRefused), ("objects", toJson (case.keys.map system.objects)),
      ("commits", toJson (system.commits.reverse.map fun commit => (commit.number, commit.objects))),
      ("branches", toJson (system.branches.map (·.map (·.number)))),
      ("applies", toJson (system.applies.reverse.map (·.source.number)))]
  return toJson states

end Shepherd.Storage
