"""Operations that HLO and StableHLO share."""
