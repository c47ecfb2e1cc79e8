"""The operator: a pure planner, and the kopf controller that carries out its plans. Nothing here is public."""
