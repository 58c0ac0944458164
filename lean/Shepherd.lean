import Shepherd.Examples
