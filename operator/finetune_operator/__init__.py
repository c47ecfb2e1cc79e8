"""The operator: a pure planner, and the kopf shell that carries out its plans. Nothing here is public."""
