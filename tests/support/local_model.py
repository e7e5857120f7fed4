"""Makes `local/` models run on one thread.

Ollama's threads spin at a barrier until all of them arrive. While other tests keep the cores busy, that is two thirds
of its CPU time.
"""

from perdure_worker.local_model import modelfile, ollama_server


def limit_inference_threads():
    """Patch this process. The models get their own tags, so the developer's own copies in the cache do not change."""
    build_modelfile = modelfile.build_modelfile
    get_model_name = ollama_server._get_model_name
    modelfile.build_modelfile = lambda *arguments: build_modelfile(*arguments) + "PARAMETER num_thread 1\n"
    ollama_server._get_model_name = lambda repository: get_model_name(repository) + "-one-thread"
