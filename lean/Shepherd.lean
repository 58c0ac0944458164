import Shepherd.Spec.Sample
