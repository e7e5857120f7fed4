FROM python:3.15-slim

COPY . /src
RUN pip install --no-cache-dir "/src[cluster]" && rm -r /src

# Packages that the flows' `python` nodes and tools import.
COPY deploy/requirements.txt /tmp/
RUN pip install --no-cache-dir --requirement /tmp/requirements.txt

RUN useradd --create-home --uid 1000 perdure && install --directory --owner perdure /data
USER perdure
ENV PERDURE_HOME=/data PYTHONUNBUFFERED=1
WORKDIR /flows
ENTRYPOINT ["perdure"]
CMD ["worker"]
