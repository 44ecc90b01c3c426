_target_: parts.Streams
stateful: true
self_sharding: false
