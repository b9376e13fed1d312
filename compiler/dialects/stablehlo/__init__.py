"""Operations that are specific to StableHLO and CHLO."""
