# Fails a pull request whose migrations cannot be taken back. Copy it to .github/workflows/, set the repository
# variable WALBACK_REPOSITORY to the Git URL of walback, and put your own tool in place of Alembic.
name: Rehearse rollback

on: pull_request

permissions:
  contents: read

jobs:
  rehearse:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      # Not under `services`, which cannot pass wal_level to the server.
      - name: Start PostgreSQL
        run: |
          POSTGRES_PASSWORD=$(openssl rand -hex 16)
          export POSTGRES_PASSWORD
          echo "::add-mask::$POSTGRES_PASSWORD"
          echo "DATABASE_URL=postgresql://postgres:$POSTGRES_PASSWORD@127.0.0.1:5432/postgres" >>"$GITHUB_ENV"
          docker run --detach --name postgres --publish 127.0.0.1:5432:5432 --env POSTGRES_PASSWORD \
            postgres:17 -c wal_level=logical
          # Over TCP: the image's first server, which is restarted, answers only on its socket.
          timeout 120 sh -c 'until docker exec postgres pg_isready --host 127.0.0.1; do sleep 1; done'

      - uses: actions/cache@v4
        with:
          path: ~/.walback
          key: walback-${{ runner.os }}-${{ github.run_id }}
          restore-keys: walback-${{ runner.os }}-
      - name: Install walback
        env:
          REPOSITORY: ${{ vars.WALBACK_REPOSITORY }}
        run: |
          cargo install --locked --git "$REPOSITORY" --root ~/.walback walback
          echo ~/.walback/bin >> "$GITHUB_PATH"

      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha }}
      - name: Migrate to the base branch, and add rows, since empty tables prove nothing
        run: |
          pip install -r requirements.txt
          alembic upgrade head
          psql "$DATABASE_URL" --set ON_ERROR_STOP=1 --file seed.sql

      - uses: actions/checkout@v4
      - name: Rehearse the new migrations
        run: |
          pip install -r requirements.txt
          walback rehearse --source "$DATABASE_URL" --junit rehearsal.xml -- alembic upgrade head

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: rehearsal
          path: rehearsal.xml
