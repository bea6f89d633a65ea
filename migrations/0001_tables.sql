-- A job is one run of a workflow. Its row in "jobs" says where it stands now; its rows in "job_events" say how it
-- got there. A job changes and its event is appended in one statement. The other tables are small and serve these two.

-- The finished statuses come last, so "status >= 'succeeded'" means finished.
create type worker.job_status as enum (
    'queued', 'scheduled', 'running', 'waiting', 'in_doubt', 'succeeded', 'failed', 'cancelled'
);

create sequence worker.job_ids;

-- Going from step to step changes no indexed column, so the update touches no index if it finds room in its page.
-- One commit often moves all the jobs of a page, which is why half of it is left free.
create table worker.jobs (
    id              bigint primary key,
    workflow        text not null,
    key             text,
    status          worker.job_status not null,
    step_id         text,
    visit           integer not null default 1,
    attempt         integer not null default 0,
    error           text,
    subject         text,
    version         integer not null,
    priority        integer not null,
    created_at      timestamptz not null,
    updated_at      timestamptz not null,
    finished_at     timestamptz,
    parent_id       bigint,
    origin_id       bigint,
    -- From here to the state, the columns belong to the engine.
    run_at          timestamptz,
    deadline        timestamptz,
    lane            text not null,
    step_number     integer not null default 1,
    visits          jsonb not null default '{}',
    failures        integer not null default 0,
    losses          integer not null default 0,
    idempotency_key uuid not null,
    memory          jsonb,
    token           bigint not null default 0,
    worker          text,
    code_version    text,
    started_at      timestamptz,
    once            text,
    settle          double precision,
    doubt           jsonb,
    stopped_at      timestamptz,
    limit_name      text,
    limit_key       text,
    parent_seq      integer,
    unreported      boolean not null default false,
    trace           text,
    key_hash        bytea,
    salt            uuid,
    seq             integer not null,
    hash            bytea not null,
    -- Last, because the WAL leaves out the end of a row as far as an update has not changed it.
    state           jsonb not null,
    constraint only_a_running_job_has_a_worker check ((status = 'running') = (worker is not null)),
    constraint doubt_is_recorded check (status <> 'in_doubt' or doubt is not null)
) with (fillfactor = 50);

create unique index jobs_by_key on worker.jobs (workflow, key_hash) where key_hash is not null;
-- One range for each step, so a claim never reads past jobs that are paused or that its worker does not serve.
create index jobs_queued on worker.jobs (workflow, version, lane, priority desc, run_at, id) where status = 'queued';
create index jobs_running on worker.jobs (worker) where status = 'running';
create index jobs_timers on worker.jobs (run_at)
    where status between 'scheduled' and 'waiting' and status <> 'running' and run_at is not null;
create index jobs_in_line on worker.jobs (workflow, version, lane, limit_name, limit_key, priority desc, id)
    where limit_name is not null;
create index jobs_stopped on worker.jobs (status, workflow, id)
    where status in ('scheduled', 'waiting', 'in_doubt', 'failed', 'cancelled');
create index jobs_finished on worker.jobs (finished_at) where finished_at is not null;
create index jobs_doubted on worker.jobs (id) where doubt is not null;
create index jobs_children on worker.jobs (parent_id, parent_seq, status) where parent_id is not null;
create index jobs_unreported on worker.jobs (id) where unreported;
create index jobs_forks on worker.jobs (origin_id) where origin_id is not null;

comment on table worker.jobs is 'Where each job stands now. Read it freely; change it only through Stepworker.';
comment on column worker.jobs.step_id is 'The current step, or the last one. Null until a worker has told the start.';
comment on column worker.jobs.visit is 'The nth time that the job''s path reaches this step.';
comment on column worker.jobs.attempt is 'The latest attempt of this visit; 0 before the first.';
comment on column worker.jobs.version is 'The workflow version that the state fits; 0 until a worker has told it.';
comment on column worker.jobs.origin_id is 'For a fork, the first job of its family.';
comment on column worker.jobs.run_at is 'When a queued job became runnable, or when a timer fires.';
comment on column worker.jobs.deadline is 'When the open wait times out.';
comment on column worker.jobs.lane is 'The step at which the job last left a worker. Indexed instead of step_id.';
comment on column worker.jobs.step_number is 'The place of the current step on the job''s path, from 1.';
comment on column worker.jobs.visits is 'How often the path has left each step.';
comment on column worker.jobs.memory is 'Signals, child jobs, and what a replay was told to keep or redo.';
comment on column worker.jobs.token is 'The fence. Each claim and move raises it, and a write must name it.';
comment on column worker.jobs.started_at is 'When the open attempt began. Null if none is open.';
comment on column worker.jobs.once is 'The once mark ("job" or "visit") under which the latest attempt began.';
comment on column worker.jobs.settle is 'That step''s settle time in seconds. Null if it had no reconciler.';
comment on column worker.jobs.doubt is 'The once attempt of which nobody knows whether it took effect.';
comment on column worker.jobs.stopped_at is 'When that attempt''s code stopped or its worker was found lost.';
comment on column worker.jobs.limit_name is 'Set while the job stands in line for room under a limit.';
comment on column worker.jobs.unreported is 'A finished child whose parent has yet to be looked at.';
comment on column worker.jobs.key_hash is 'SHA-256 of the key. It still deduplicates after the key is erased.';
comment on column worker.jobs.salt is 'Random input to digests and idempotency keys. Null once the job is erased.';
comment on column worker.jobs.hash is 'The hash of the job''s last event, whose number is seq.';

-- There is no foreign key to jobs: only statements that hold the job's row append here, and it would slow each step.
create table worker.job_events (
    job_id          bigint not null,
    seq             integer not null,
    kind            text not null,
    step_id         text,
    visit           integer not null,
    attempt         integer not null,
    step_number     integer not null,
    started_at      timestamptz not null,
    finished_at     timestamptz not null,
    actor           text,
    role            text not null,
    code_version    text,
    version         integer not null,
    next_step       text,
    once            text,
    outcome         text,
    idempotency_key uuid,
    tool            text,
    input_state     jsonb,
    output_state    jsonb,
    error           text,
    detail          jsonb,
    digest          bytea not null,
    hash            bytea not null,
    primary key (job_id, seq)
);

comment on table worker.job_events is 'Append-only: one row for each attempt and for all else that happens to a job.';
comment on column worker.job_events.kind is 'An attempt is succeeded, failed, lost or interrupted.';
comment on column worker.job_events.actor is 'The worker, or the person as the sender named them.';
comment on column worker.job_events.role is 'The database role that wrote the row.';
comment on column worker.job_events.outcome is 'What this row says of a once step''s effect: done, not_done or unknown.';
comment on column worker.job_events.digest is 'Salted SHA-256 of the erasable columns: both states, error and detail.';
comment on column worker.job_events.hash is 'SHA-256 of the previous hash, the digest and every other column.';

-- The indexes of queued and running jobs grow until a vacuum, and that often waits its turn behind one of the log.
-- So both come early and are short.
alter table worker.jobs set (
    autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 10000, autovacuum_vacuum_cost_limit = 2000);
alter table worker.job_events set (autovacuum_vacuum_insert_scale_factor = 0.01, autovacuum_vacuum_cost_limit = 2000);

-- lz4 compresses large states several times faster than the default, but not every server is built with it.
do $$
begin
    alter table worker.jobs alter state set compression lz4;
    alter table worker.job_events alter input_state set compression lz4, alter output_state set compression lz4;
exception when feature_not_supported then null;
end $$;

-- No plan depends on these columns. ANALYZE would spend most of its time sorting them, and keep samples of states.
alter table worker.jobs alter state set statistics 0, alter memory set statistics 0, alter visits set statistics 0;
alter table worker.job_events
    alter input_state set statistics 0, alter output_state set statistics 0, alter detail set statistics 0;

create table worker.job_subjects (
    subject text not null,
    job_id  bigint not null,
    primary key (job_id, subject)
);
create index job_subjects_by_subject on worker.job_subjects (subject);
comment on table worker.job_subjects is 'Every subject whose data a job holds or once held.';

create table worker.operator_events (
    seq      bigint primary key,
    kind     text not null,
    at       timestamptz not null,
    actor    text not null,
    role     text not null,
    reason   text,
    detail   jsonb not null,
    hash     bytea not null
);
comment on table worker.operator_events is 'Append-only, chained: what people did that concerns no single job.';

create table worker.workflows (
    name         text not null,
    version      integer not null,
    graph        jsonb not null,
    published_at timestamptz not null default now(),
    primary key (name, version)
);
comment on table worker.workflows is 'Each workflow''s graph and state schema, so that tools need no application code.';

create table worker.workers (
    name         text primary key,
    code_version text,
    concurrency  integer not null,
    serves       jsonb not null,
    started_at   timestamptz not null default now(),
    expires_at   timestamptz not null,
    ended_at     timestamptz
);
comment on table worker.workers is 'One lease for each worker, covering all the jobs that it holds.';
comment on column worker.workers.serves is 'For each workflow, the versions and the step names that the worker knows.';
comment on column worker.workers.ended_at is 'When it stopped or was found lost. An ended lease is never renewed.';

create table worker.pauses (
    workflow text,
    step_id  text,
    since    timestamptz not null default now(),
    actor    text not null,
    reason   text,
    constraint one_pause_for_each_scope unique nulls not distinct (workflow, step_id),
    constraint a_step_belongs_to_a_workflow check (step_id is null or workflow is not null)
);
comment on table worker.pauses is 'The kill switch. Null stands for every workflow, or every step.';

create table worker.limits (
    name                 text primary key,
    rate                 integer,
    per                  double precision not null,
    concurrency          integer,
    override_rate        integer,
    override_per         double precision,
    override_concurrency integer
);
comment on table worker.limits is 'Each limit as the code declares it, and what an operator put in its place.';

create table worker.permits (
    id         uuid primary key,
    limit_name text not null,
    limit_key  text not null,
    job_id     bigint not null,
    token      bigint not null,
    worker     text not null,
    taken_at   timestamptz not null,
    held       boolean not null default true
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
create index permits_taken on worker.permits (limit_name, limit_key, taken_at);
create index permits_held on worker.permits (limit_name, limit_key) where held;
comment on table worker.permits is 'Recent starts under a limit. One is held for as long as its code may be running.';

create table worker.schedules (
    workflow text not null,
    name     text not null,
    cron     text not null,
    timezone text not null,
    missed   text not null,
    next_at  timestamptz not null,
    error    text,
    primary key (workflow, name)
);
comment on table worker.schedules is 'The next tick of each schedule. Whichever worker locks the row enqueues its job.';
