_target_: parts.Tripwire
