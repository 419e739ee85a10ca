FROM python:3.12-bookworm AS build
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.12-slim-bookworm
RUN --mount=type=bind,from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir /wheels/*.whl \
    && useradd --create-home unmask \
    && install -d -o unmask /home/unmask/.cache
USER unmask
# Downloaded models and packed weights.
VOLUME /home/unmask/.cache
EXPOSE 8000
ENTRYPOINT ["unmask"]
CMD ["serve", "--host", "0.0.0.0"]
