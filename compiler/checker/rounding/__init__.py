"""The question of rounding: what each snapshot, and the real back end, give at declared precision."""
