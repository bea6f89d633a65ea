-- name: job_row
-- The columns of rules.records.Row, in its order.
j.id, j.workflow, j.key, j.status::text, j.step_id, j.visit, j.attempt, j.error, j.subject, j.version, j.priority,
j.parent_id, j.parent_seq, j.origin_id, j.deadline, j.step_number, j.visits::text, j.failures, j.losses,
j.idempotency_key::text, j.memory::text, j.token, j.worker, j.started_at, j.once, j.settle, j.doubt::text, j.stopped_at,
j.limit_name, j.limit_key, j.trace, j.salt::text, j.expires_at, j.has_turn, j.seq, clock_timestamp(), j.state::text

-- name: jobs_read
select {job_row} from worker.jobs j where j.id = any(%(ids)s::bigint[]) order by j.id;

-- name: jobs_lock
select from worker.jobs where id = any(%(ids)s::bigint[]) order by id for no key update;

-- name: job_lock_if_free
select true from worker.jobs where id = %(id)s::bigint for no key update skip locked;

-- name: jobs_insert
select worker.insert_jobs(
    %(workflow)s::text, %(version)s::integer, %(start)s::text, %(items)s::jsonb, %(priority)s::integer,
    coalesce(%(at)s::timestamptz, pg_catalog.statement_timestamp() + pg_catalog.make_interval(secs => %(delay)s::float8)),
    %(actor)s::text, %(trace)s::text, %(parent_id)s::bigint, %(parent_seq)s::integer, %(origin_id)s::bigint),
    pg_catalog.statement_timestamp();

-- name: job_debounce
select id, created from worker.debounce_job(
    %(workflow)s::text, %(version)s::integer, %(start)s::text, %(item)s::jsonb, %(priority)s::integer,
    coalesce(%(at)s::timestamptz, pg_catalog.statement_timestamp() + pg_catalog.make_interval(secs => %(delay)s::float8)),
    %(actor)s::text, %(trace)s::text, %(debounce_key)s::text);

-- name: state_size
-- An upper bound on the bytes of j.state that reads no large one. Compression gains at most 256 to 1.
case when pg_column_compression(j.state) is null then pg_column_size(j.state)
    else least(pg_column_size(j.state), 65536) * 256 end + {size_apart}

-- name: is_not_refused
-- Follows a job's id. Unlike "<> all" on a parameter, this is hashed, so thousands of refused jobs cost little.
not in (select unnest(%(skip)s::bigint[]))

-- name: jobs_claimable
-- The next jobs to claim, as many as fit the slots and the bytes. A lane is one step of one version that this worker
-- serves. A job is "fresh" if its row holds nothing that rules.arrival would have to look at.
select c.id, c.step, c.adopts, c.start from (
    select q.id, l.step, l.adopts,
        l.direct and q.fresh and q.step_number <= l.max_steps and (q.has_subject or not l.subject)
            and (q.has_turn is true or not l.serial) as start,
        sum(q.size) over (order by q.priority desc, l.limited and %(limited_last)s::boolean, q.run_at, q.id
                          rows unbounded preceding) - q.size as bytes_before
    from (
        select * from jsonb_to_recordset(%(lanes)s::jsonb) as l (
            workflow text, version integer, lane text, step text, adopts integer, direct boolean, limited boolean,
            max_steps integer, subject boolean, serial boolean)
        where ({lease_holds})
            and not exists (select from pause p where worker.pause_covers(p.workflow, p.step_id, l.workflow, l.step))
        offset 0
    ) l
    cross join lateral (
        select j.id, j.priority, j.run_at, j.step_number, j.has_turn, j.subject is not null as has_subject, {state_size} as size,
            j.doubt is null and j.memory is null and j.visit = 1 and j.losses = 0
                and coalesce(j.expires_at > clock_timestamp(), true) as fresh
        from worker.jobs j
        where j.status = 'queued' and j.workflow = l.workflow and j.version = l.version and j.lane = l.lane
            and j.id {is_not_refused}
        order by j.priority desc, j.run_at, j.id
        limit %(count)s::integer
        for no key update skip locked
    ) q
    order by q.priority desc, l.limited and %(limited_last)s::boolean, q.run_at, q.id
    limit %(count)s::integer
) c
where c.bytes_before < %(bytes)s::bigint

-- name: jobs_claim
-- The claim opens the attempt too, if the job is fresh and its step needs nothing first. That is never so at a once
-- step. Any other job is only taken, and rules.arrival decides.
with pause as materialized (
    select * from worker.pauses_in_force()
), claimed as materialized (
    {jobs_claimable}
)
update worker.jobs j
set status = 'running', token = j.token + 1, worker = %(worker)s::text, step_id = c.step, version = c.adopts,
    code_version = (select w.code_version from worker.workers w where w.name = %(worker)s::text),
    updated_at = clock_timestamp(),
    attempt = j.attempt + c.start::integer,
    started_at = case when c.start then clock_timestamp() end,
    once = case when not c.start then j.once end,
    settle = case when not c.start then j.settle end
from claimed c
where j.id = c.id
returning {job_row};

-- name: jobs_claim_candidates
with pause as materialized (select * from worker.pauses_in_force())
{jobs_claimable};

-- name: event_chained
-- The rows of "c", one for each locked job, with the job's new hash. A row without a kind appends nothing.
c.*, case when c.kind is not null then worker.event_hash(
    c.previous, c.digest, c.id, c.last_seq + 1, c.kind, c.event_step, c.event_visit, c.event_attempt, c.event_number,
    coalesce(c.began, c.now), c.now, c.actor, session_user::text, c.code_version, c.event_version, c.next_step,
    c.event_once, c.outcome, c.event_key, c.tool) else c.previous end as hash

-- name: events_append
-- How every event is appended, from the CTE "event".
logged as (
    insert into worker.job_events (
        job_id, seq, kind, step_id, visit, attempt, step_number, started_at, finished_at, actor, role, code_version,
        version, next_step, once, outcome, idempotency_key, tool, input_state, output_state, error, detail, digest, hash)
    select id, last_seq + 1, kind, event_step, event_visit, event_attempt, event_number, coalesce(began, now), now,
        actor, session_user::text, code_version, event_version, next_step, event_once, outcome, event_key, tool,
        input_state, output_state, event_error, detail, digest, hash
    from event where kind is not null
), named as (
    insert into worker.job_subjects select new_subject, id from event where new_subject is not null on conflict do nothing
)

-- name: jobs_move
-- Appends each job's event, moves the job, and opens its next attempt. The token fences off a worker that has lost the
-- job, and seq a decision made before the latest event. Repeating the statement therefore changes nothing.
-- After a restore, a token can come round again, so a worker never moves a job that another one has, nor one that it
-- takes for "held" and nobody has. And a once step that the restore guard covers does not start: its job stays with
-- the worker, which is told why. A start that meets a pause, or arrives after the deadline, queues the job instead.
{move_events}
{move_update};

-- name: moves_given
-- The usual move, from a step that succeeded to the next one's first attempt, leaves most fields out, and a job that
-- succeeds where it stands also leaves out its place. Reading them would be a tenth of the statement's work.
-- "input" is the job's present state, if from now on other fields of it are to be kept apart.
select *, coalesce(given_status, 'running') as status, coalesce(given_visit, 1) as visit,
    coalesce(given_attempt, 0) as attempt, coalesce(given_version, 1) as version,
    coalesce(given_start, given_status = 'running', true) as start,
    nullif(coalesce(given_kind, 'succeeded'), '') as kind, coalesce(given_with_input, true) as with_input
from jsonb_to_recordset(%(moves)s::jsonb) as m (
    id bigint, token bigint, seq integer, step_id text, step_number integer, visits jsonb, idempotency_key uuid,
    state jsonb, given_status worker.job_status, given_visit integer, given_attempt integer, given_version integer,
    given_start boolean, given_kind text, given_with_input boolean, failures integer, losses integer, error text,
    subject text, deadline timestamptz, once text, settle float8, doubt jsonb, limit_name text, limit_key text,
    delay float8, timeout float8, stopped boolean, memory jsonb, expires_at timestamptz, actor text, outcome text,
    next_step text, event_error text, detail jsonb, at_new_step boolean, input jsonb, keeps_run_at boolean)

-- name: move_events
-- "offset 0" has each level's values computed once, without the copying that a CTE of its own would cost.
with pause as materialized (
    select * from worker.pauses_in_force()
), event as materialized (
    select {event_chained} from (
        select m.id, coalesce(m.step_id, j.step_id) as step_id, coalesce(m.step_number, j.step_number) as step_number,
            coalesce(m.idempotency_key, j.idempotency_key) as idempotency_key,
            case when m.step_number is null then j.attempt else m.attempt end as attempt,
            m.visit, m.version, m.visits, m.failures, m.losses, m.error, m.subject, m.deadline, m.once, m.settle, m.doubt, m.limit_name, m.limit_key, m.start,
            m.delay, m.timeout, m.stopped, m.memory, m.expires_at, m.keeps_run_at, m.kind, m.outcome, m.event_error, m.detail,
            coalesce(m.actor, case when m.kind = 'succeeded' then j.worker end) as actor,
            coalesce(m.next_step, case when m.kind = 'succeeded' then coalesce(m.step_id, '__end__') end) as next_step,
            case when m.once is not null and m.start and m.doubt is null and (select guarding from worker.notice_restore())
                then worker.restore_in_the_way(m.id, m.step_id, m.visit) end as restore,
            clock_timestamp() as now, j.seq as last_seq, j.hash as previous, j.code_version, null::text as tool,
            case when m.with_input then coalesce(m.input, j.state) end as input_state, m.state as output_state,
            m.input as restated, nullif(j.output_text, j.input_text) as new_text,
            worker.event_digest(j.salt, j.input_text, j.output_text, m.event_error, m.detail) as digest,
            nullif(m.subject, j.subject) as new_subject, j.once as event_once, j.started_at as began,
            case when m.at_new_step then m.step_id else j.step_id end as event_step,
            case when m.at_new_step then m.visit else j.visit end as event_visit,
            case when m.at_new_step then m.attempt else j.attempt end as event_attempt,
            case when m.at_new_step then m.step_number else j.step_number end as event_number,
            case when m.at_new_step then m.version else j.version end as event_version,
            case when m.at_new_step then m.idempotency_key else j.idempotency_key end as event_key,
            case when m.status = 'running' and (m.start and m.doubt is null and m.expires_at <= clock_timestamp() or exists (
                select from pause p where worker.pause_covers(p.workflow, p.step_id, j.workflow, m.step_id)
            )) then 'queued' else m.status end as status
        from ({moves_given}) m
        cross join lateral (
            select j.workflow, j.step_id, j.visit, j.attempt, j.step_number, j.version, j.idempotency_key, j.subject,
                j.once, j.started_at, j.worker, j.code_version, j.salt, j.seq, j.hash, j.state,
                case when m.with_input then coalesce(m.input, j.state)::text end as input_text, m.state::text as output_text
            from worker.jobs j
            where j.id = m.id and j.token = m.token and j.seq = m.seq and coalesce(j.worker = %(worker)s::text, not %(held)s::boolean)
            for no key update skip locked
        ) j
        offset 0
    ) c
), {events_append}

-- name: move_update
update worker.jobs j
set token = j.token + 1, status = m.status, step_id = m.step_id, visit = m.visit, step_number = m.step_number,
    version = m.version, visits = m.visits, idempotency_key = m.idempotency_key, error = m.error,
    failures = coalesce(m.failures, 0), losses = coalesce(m.losses, 0), subject = m.subject, once = m.once,
    settle = m.settle, doubt = m.doubt, limit_name = m.limit_name, limit_key = m.limit_key, expires_at = m.expires_at,
    -- A large state that has not changed is neither written again nor sent back.
    state = case when m.new_text is null then coalesce(m.restated, j.state) else m.output_state end,
    memory = case when m.memory is null then j.memory else nullif(m.memory, '{}') end,
    attempt = m.attempt + (m.start and m.status = 'running' and m.doubt is null and m.restore is null)::integer,
    started_at = case when m.start and m.status = 'running' and m.restore is null then m.now end,
    worker = case when m.status = 'running' then %(worker)s::text end,
    code_version = case when m.status = 'running' then coalesce(
        j.code_version, (select w.code_version from worker.workers w where w.name = %(worker)s::text)) end,
    lane = case when m.status = 'running' then j.lane else coalesce(m.step_id, '') end,
    deadline = coalesce(m.deadline, m.now + make_interval(secs => m.timeout)),
    run_at = case m.status when 'running' then j.run_at
        when 'queued' then case when m.keeps_run_at then coalesce(j.run_at, j.created_at) else m.now end
        when 'scheduled' then m.now + make_interval(secs => m.delay)
        when 'waiting' then coalesce(m.deadline, m.now + make_interval(secs => m.timeout)) end,
    stopped_at = case when m.doubt is null then null when m.stopped then m.now else j.stopped_at end,
    updated_at = m.now,
    finished_at = case when m.status >= 'succeeded' then m.now end,
    unreported = m.status >= 'succeeded' and j.parent_id is not null,
    seq = j.seq + (m.kind is not null)::integer, hash = m.hash
from event m
where j.id = m.id
-- The next step gets the state as PostgreSQL stored it, exactly as it would after a crash.
returning j.id, j.status::text, j.attempt, j.started_at is not null, j.deadline, j.stopped_at, j.token, j.seq, m.now,
    m.restore::text, case when j.status = 'running' then m.new_text end;

-- name: jobs_note
-- Appends an event to each job and leaves its token alone, so whichever worker has the job keeps it.
-- A note that names a token lets a call begin, so it needs that token, its actor to have the job, and no pause.
-- An erased job gets no content.
with pause as materialized (
    select * from worker.pauses_in_force()
), found as materialized (
    select n.*, j.seq as last_seq, j.hash as previous, j.salt,
        case when n.token is null or j.worker = n.actor then j.token else -1 end as last_token,
        case when n.token is null then false else exists (
            select from pause p where worker.pause_covers(p.workflow, p.step_id, j.workflow, n.step_id)) end as paused
    from jsonb_to_recordset(%(notes)s::jsonb) as n (
        id bigint, seq integer, token bigint, step_id text, visit integer, attempt integer, step_number integer,
        version integer, once text, idempotency_key uuid, kind text, actor text, outcome text, next_step text,
        tool text, started_at timestamptz, input_state jsonb, output_state jsonb, error text, detail jsonb,
        memory jsonb, subject text, stopped boolean, ends_doubt boolean)
    cross join lateral (
        select j.workflow, j.token, j.worker, j.seq, j.hash, j.salt from worker.jobs j where j.id = n.id
        for no key update skip locked
    ) j
), event as materialized (
    select {event_chained} from (
        select n.id, n.last_seq, n.previous, clock_timestamp() as now, n.started_at as began, n.kind, n.actor,
            n.outcome, n.next_step, n.tool, n.step_id as event_step, n.visit as event_visit, n.attempt as event_attempt,
            n.step_number as event_number, n.version as event_version, n.once as event_once,
            n.idempotency_key as event_key, n.stopped, n.ends_doubt, content.*,
            (select w.code_version from worker.workers w where w.name = n.actor) as code_version,
            worker.event_digest(
                n.salt, content.input_state::text, content.output_state::text, content.event_error, content.detail) as digest
        from found n left join lateral (
            select n.input_state, n.output_state, n.error as event_error, n.detail, n.memory, n.subject as new_subject
            where n.salt is not null) content on true
        where coalesce(n.seq = n.last_seq, true) and coalesce(n.token = n.last_token, true) and not n.paused
        offset 0
    ) c
), {events_append}, noted as (
    update worker.jobs j
    set seq = j.seq + 1, hash = e.hash, memory = case when e.memory is null then j.memory else nullif(e.memory, '{}') end,
        doubt = case when not e.ends_doubt then j.doubt end,
        -- A parent's clean-up waits for the doubts of its cancelled children.
        unreported = j.unreported or (e.ends_doubt and j.status = 'cancelled' and j.parent_id is not null),
        stopped_at = case when e.ends_doubt then null when e.stopped then e.now else j.stopped_at end
    from event e where j.id = e.id
)
select n.id, n.last_token, n.last_seq, n.paused, e.now, (e.detail -> 'result')::text
from found n left join event e on e.id = n.id;

-- name: jobs_existing
select id from worker.jobs where id = any(%(ids)s::bigint[]);

-- name: event_identity
select kind, tool, actor, step_id, visit, attempt, finished_at, (detail -> 'result')::text from worker.job_events
where job_id = %(id)s::bigint and seq = %(seq)s::integer;

-- name: family_lock
select pg_advisory_xact_lock('worker.jobs'::regclass::integer, hashint8(%(origin)s::bigint));

-- name: fan_out_twin
-- A relative that fanned out at the same step and visit since this job was last let through by the replay guard.
select other.job_id
from worker.job_events own
cross join (select %(origin)s::bigint as id union all select id from worker.jobs where origin_id = %(origin)s::bigint) r
cross join lateral (
    select e.job_id from worker.job_events e
    where e.job_id = r.id and e.job_id <> own.job_id and (e.step_id, e.visit) = (own.step_id, own.visit)
        and e.kind <> 'kept' and e.detail ? 'children' and e.finished_at > (
            select max(g.finished_at) from worker.job_events g
            where g.job_id = own.job_id and g.kind in ('enqueued', 'replayed'))
) other
where own.job_id = %(id)s::bigint and own.seq = %(seq)s::integer
limit 1;

-- name: events_outline
select {event_entry}
from worker.job_events e
where e.job_id = any(%(ids)s::bigint[]) and e.tool is null
order by e.job_id, e.seq;

-- name: event_states
select worker.whole_state(job_id, input_state), worker.whole_state(job_id, coalesce(output_state, input_state))
from worker.job_events where job_id = %(id)s and seq = %(seq)s;

-- name: workflow_graph
select w.graph::text from worker.workflows w
where w.name = %(name)s and (%(version)s::integer is null or w.version = %(version)s::integer
    or (not %(exact)s and w.graph -> 'upgrades' @> to_jsonb(%(version)s::integer)))
order by w.version = (select c.version from worker.current_workflows c where c.name = %(name)s) desc, w.version desc
limit 1;

-- name: workers_notify
select worker.notify(%(what)s);
