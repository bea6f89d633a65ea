-- Enqueueing. These functions run as their owner, so a producer needs no right to write to any table.

create view worker.current_workflows as
select distinct on (w.name) w.name, w.version, w.graph, w.published_at
from worker.workflows w
order by w.name,
    exists (select from worker.workers r where r.ended_at is null and r.expires_at > now()
            and r.serves -> w.name -> 'versions' @> to_jsonb(w.version)) desc,
    w.version desc;
comment on view worker.current_workflows is 'The version that a job enqueued by name gets: the highest one served.';

-- Wakes the workers at commit. NOTIFY makes committing transactions queue for one lock, so very busy producers can
-- turn it off with "set stepworker.notify = off"; workers then find the jobs by polling.
create function worker.notify(what text) returns void language sql
begin atomic
    select pg_notify('worker.jobs', what) where current_setting('stepworker.notify', true) is distinct from 'off';
end;

-- The client's way in. "items" is an array of {state, key, subject}. The result has one id for each item, in order,
-- or null where the key was taken.
create function worker.insert_jobs(
    workflow text, version integer, step_id text, items jsonb, priority integer, run_at timestamptz, actor text,
    trace text default null, parent_id bigint default null, parent_seq integer default null,
    origin_id bigint default null
) returns bigint[] language plpgsql security definer set search_path = pg_catalog, pg_temp set jit = off as $$
#variable_conflict use_column
declare
    now timestamptz := statement_timestamp();
    role text := session_user;
    genesis bytea := convert_to(workflow, 'UTF8');
    status worker.job_status := case when run_at > now then 'scheduled' else 'queued' end;
    ids bigint[];
begin
    with item as materialized (
        select i.*, worker.event_hash(
            genesis, i.digest, i.id, 1, 'enqueued', step_id, 1, 0, 1, now, now, actor, role, null, version, null, null,
            null, null, null) as hash
        from (
            select i.*, worker.event_digest(i.salt, null, i.state::text, null, null) as digest
            from (
                select i.*, nextval('worker.job_ids') as id, gen_random_uuid() as salt
                from rows from (jsonb_to_recordset(items) as (state jsonb, key text, subject text))
                    with ordinality as i (state, key, subject, n)
                offset 0
            ) i
            offset 0
        ) i
    ), job as (
        insert into worker.jobs as j (
            id, workflow, key, key_hash, status, step_id, lane, subject, version, priority, created_at, updated_at,
            run_at, state, parent_id, parent_seq, origin_id, trace, idempotency_key, salt, seq, hash)
        select i.id, workflow, i.key, sha256(convert_to(i.key, 'UTF8')), status, step_id, coalesce(step_id, ''),
            i.subject, version, priority, now, now, greatest(run_at, now), i.state, parent_id, parent_seq, origin_id,
            trace, gen_random_uuid(), i.salt, 1, i.hash
        from item i
        on conflict (workflow, key_hash) where key_hash is not null do nothing
        returning j.id
    ), event as (
        insert into worker.job_events (
            job_id, seq, kind, step_id, visit, attempt, step_number, started_at, finished_at, actor, role, version,
            output_state, digest, hash)
        select i.id, 1, 'enqueued', step_id, 1, 0, 1, now, now, actor, role, version, i.state, i.digest, i.hash
        from item i where i.key is null or i.id in (select j.id from job j)
    ), named as (
        insert into worker.job_subjects select i.subject, i.id from item i
        where i.subject is not null and (i.key is null or i.id in (select j.id from job j))
    )
    select array_agg(case when i.key is null or i.id in (select j.id from job j) then i.id end order by i.n)
    into ids from item i;
    perform worker.notify(status::text);
    return ids;
end $$;

-- The jobs that hold these keys, each with the state it was enqueued with (null once erased).
create function worker.jobs_by_key(workflow text, keys text[]) returns table (key text, id bigint, first_state jsonb)
language sql stable security definer
begin atomic
    select k, j.id, (select e.output_state from worker.job_events e where e.job_id = j.id and e.seq = 1)
    from unnest(keys) k
    join worker.jobs j on j.workflow = jobs_by_key.workflow and j.key_hash = sha256(convert_to(k, 'UTF8'));
end;

-- Lets tools know a workflow before any worker has run. Only a worker replaces a graph.
create function worker.introduce_workflow(name text, version integer, graph jsonb) returns void
language sql security definer
begin atomic
    insert into worker.workflows (name, version, graph) values (name, version, graph) on conflict do nothing;
end;

create function worker.enqueue(workflow text, state jsonb, key text default null, on_conflict text default 'error')
returns bigint language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    known worker.current_workflows;
    first record;
    id bigint;
    problem text := case
        when workflow is null or length(workflow) not between 1 and 200 then 'a workflow''s name has 1 to 200 characters'
        when length(key) not between 1 and 1000 then 'a key has 1 to 1000 characters'
        when on_conflict is null or on_conflict not in ('error', 'existing') then 'on_conflict is "error" or "existing"'
        when jsonb_typeof(state) is distinct from 'object' then 'the state must be a JSON object'
        when octet_length(state::text) > 16 * 1024 * 1024 then 'the state is larger than 16 MiB'
        when jsonb_path_exists(state, 'strict $.**{100} ? (@.type() == "object" || @.type() == "array")')
            then 'the state is more than 100 levels deep'
    end;
begin
    if problem is not null then
        raise exception '%', problem using errcode = 'invalid_parameter_value';
    end if;
    select * into known from worker.current_workflows w where w.name = workflow;
    id := (worker.insert_jobs(
        workflow, coalesce(known.version, 0), known.graph ->> 'start',
        jsonb_build_array(jsonb_build_object('state', state, 'key', key)), 0, null, session_user::text))[1];
    if id is not null then
        return id;
    end if;
    select * into strict first from worker.jobs_by_key(workflow, array[key]);
    if on_conflict = 'error' and first.first_state <> state then
        raise exception 'job % already has this key, and was enqueued with another state', first.id
            using errcode = 'unique_violation', hint = 'Pass on_conflict => ''existing'' to get that job anyway.';
    end if;
    return first.id;
end $$;
comment on function worker.enqueue is 'Adds a job and returns its id. A key that is taken returns the first job''s id.';

revoke all on function worker.insert_jobs, worker.jobs_by_key, worker.introduce_workflow, worker.enqueue from public;
