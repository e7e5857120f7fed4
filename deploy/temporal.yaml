# Temporal's dynamic configuration. It matches DYNAMIC_CONFIG in worker/perdure_worker/embedded/temporal_server.py.

# These reduce the latency between consecutive steps.
history.transferProcessorMaxPollRPS: [{value: 2000}]
history.timerProcessorMaxPollRPS: [{value: 50}]
history.timerProcessorMaxTimeShift: [{value: 20ms}]
system.enableActivityEagerExecution: [{value: true}]
matching.numTaskqueueReadPartitions: [{value: 1}]
matching.numTaskqueueWritePartitions: [{value: 1}]

# By default the server fails a workflow task during which over 100 results arrive, which forces a replay.
history.maximumBufferedEventsBatch: [{value: 100000}]

# Continue-as-new briefly stalls a run. At the default 4 MB, a batch with a page of text per row would need it.
limit.historySize.suggestContinueAsNew: [{value: 8388608}]

# Rate limits isolate tenants, and this server has only one.
frontend.rps: [{value: 100000}]
frontend.namespaceRPS: [{value: 100000}]
frontend.namespaceCount: [{value: 100000}]
history.rps: [{value: 100000}]
matching.rps: [{value: 100000}]
matching.persistenceMaxQPS: [{value: 100000}]
admin.matchingNamespaceToPartitionDispatchRate: [{value: 100000}]
admin.matchingNamespaceTaskqueueToPartitionDispatchRate: [{value: 100000}]

frontend.enableServerVersionCheck: [{value: false}]
